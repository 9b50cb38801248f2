"""A read-out of the true task from an agent's memory. It is solved for, and so has no gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

FOLDS, RANDOM_FEATURES = 5, 192
# The ridge penalties that are tried, for each row. The last leaves only the mean.
PENALTIES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 1e9)
# A feature counts up to this many deviations from its mean.
REACH = 6.0
# The share of a normal distribution within two deviations.
WITHIN_TWO = 0.9545
# A stage of a trial is calibrated on its own if so many trials reach it.
LEAST_ERRORS = 16


class Examples(NamedTuple):
    """What a probe is fitted on: ``memory [n, size]``, ``task [n, task_size]``, and the others ``[n]``.

    Attributes:
        steps: How many steps of its trial each memory has seen.
        groups: Each is held out whole.
        calibrates: Whether its error shows what errors to expect.
    """

    memory: Tensor
    task: Tensor
    steps: Tensor
    groups: Tensor
    calibrates: Tensor


class Ridge:
    """Ridge regression on ``inputs [n, size]``, with the penalty that is best on held-out ``folds [n]``."""

    def __init__(self, inputs: Tensor, folds: Tensor) -> None:
        self.count, self.held = len(inputs), [folds == fold for fold in folds.unique()]
        self.parts = [inputs[rows] for rows in self.held]
        grams = [part.T @ part for part in self.parts]
        whole = torch.stack(grams).sum(0)
        self.whole, self.without = torch.linalg.eigh(whole), [torch.linalg.eigh(whole - g) for g in grams]

    def _weights(self, gram: Any, product: Tensor) -> Tensor:
        """``[size, penalties, m]``."""
        (values, vectors), penalties = gram, self.count * product.new_tensor(PENALTIES)
        shrunk = (vectors.T @ product).unsqueeze(1) / (values.unsqueeze(1) + penalties).unsqueeze(2)
        return torch.tensordot(vectors, shrunk, 1)

    def fit(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The weights ``[size, m]`` for centred ``targets [n, m]``, and the held-out predictions."""
        products = [part.T @ targets[rows] for part, rows in zip(self.parts, self.held, strict=True)]
        product = torch.stack(products).sum(0)
        predicted = targets.new_empty(len(targets), len(PENALTIES), targets.shape[1])
        for rows, part, gram, own in zip(self.held, self.parts, self.without, products, strict=True):
            predicted[rows] = torch.tensordot(part, self._weights(gram, product - own), 1)
        best = (predicted - targets.unsqueeze(1)).square().sum(0).argmin(0).view(1, 1, -1)
        weights = self._weights(self.whole, product)
        return weights.take_along_dim(best, 1)[:, 0], predicted.take_along_dim(best, 1)[:, 0]


class TaskProbe(nn.Module):
    """The mean and the spread of each of a task's numbers, in their own units, given a memory.

    Both are linear in the memory and in random features of it. The spread is fitted to the mean's errors on
    tasks that it has not seen, so what the memory cannot tell keeps the spread of the training tasks. It is
    then scaled for each step of a trial, so that 95% of those errors lie within two deviations.
    """

    centre: Tensor
    scale: Tensor
    projection: Tensor
    offset: Tensor
    feature_mean: Tensor
    mean_weights: Tensor
    prior_mean: Tensor
    prior_spread: Tensor
    spread_weights: Tensor
    log_spread: Tensor

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._keep(**tensors)

    def _keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float())

    def features(self, memory: Tensor) -> Tensor:
        standard = ((memory - self.centre) * self.scale).clamp(-REACH, REACH)
        return (
            torch.cat([standard, (standard @ self.projection + self.offset).tanh()], -1) - self.feature_mean
        )

    def forward(self, memory: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Both ``[batch, task_size]``, for ``memory [batch, size]`` after ``steps [batch]`` of a trial."""
        features, stages = self.features(memory), self.log_spread.view(-1, len(self.prior_mean))
        stage = stages[steps.clamp(max=len(stages) - 1).long()]
        share = (features @ self.spread_weights + stage).clamp(max=0).exp()
        return self.prior_mean + self.prior_spread * (features @ self.mean_weights), self.prior_spread * share

    @classmethod
    def fitted(cls, examples: Examples) -> Self:
        memory, task, steps, groups, own = examples
        generator, size, spread = torch.Generator().manual_seed(0), memory.shape[1], memory.std(0)
        count = min(RANDOM_FEATURES, len(memory) // 8)
        probe = cls({"centre": memory.mean(0), "feature_mean": torch.zeros(())})
        probe._keep(
            scale=torch.where(spread > 1e-6, 1 / spread, 0),
            projection=torch.randn(size, count, generator=generator) / size**0.5,
            offset=torch.randn(count, generator=generator),
        )
        features, task = probe.features(memory).double(), task.double()
        prior_mean, prior_spread = task.mean(0), task.std(0, correction=0)
        standard = (task - prior_mean) / prior_spread.where(prior_spread > 0, 1)
        centred = features - features.mean(0)
        mean_weights, predicted = _regress(centred, standard, groups, size)
        error, shift = (predicted - standard).abs()[own], centred[own].mean(0)
        # In logarithms, since errors shrink manifold over a trial. One near 0 says little of the spread.
        size_of_error = (error + 0.2 * _by_stage(error, steps[own], _mean)[steps[own]] + 1e-6).log()
        size_of_error -= _by_stage(size_of_error, steps[own], _mean)[steps[own]]
        spread_weights, predicted = _regress(centred[own] - shift, size_of_error, groups[own], size)
        log_spread = _by_stage(error / predicted.exp(), steps[own], _log_deviation) - shift @ spread_weights
        probe._keep(feature_mean=features.mean(0), prior_mean=prior_mean, prior_spread=prior_spread)
        probe._keep(mean_weights=mean_weights, spread_weights=spread_weights, log_spread=log_spread)
        return probe


def _regress(features: Tensor, targets: Tensor, groups: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """``Ridge.fit``, on only the first ``size`` features where the random ones add nothing but noise."""
    fits = (Ridge(features[:, :width], groups % FOLDS).fit(targets) for width in (size, None))
    (plain, first), (richer, second) = fits
    suffices = (first - targets).square().sum(0) <= (second - targets).square().sum(0)
    weights = pad(plain, (0, 0, 0, len(richer) - size)).where(suffices, richer)
    return weights, first.where(suffices, second)


def _by_stage(values: Tensor, steps: Tensor, statistic: Callable[[Tensor], Tensor]) -> Tensor:
    """``[last step + 1, m]``: the ``statistic`` of ``values [n, m]`` at each step, interpolated."""
    stages, counts = steps.unique(return_counts=True)
    stages = stages[counts >= LEAST_ERRORS]
    if not len(stages):
        return statistic(values).expand(int(steps.max()) + 1, -1)
    found = torch.stack([statistic(values[steps == stage]) for stage in stages], 1)
    every = np.arange(int(steps.max()) + 1)
    return torch.from_numpy(np.stack([np.interp(every, stages, each) for each in found], 1))


def _mean(values: Tensor) -> Tensor:
    return values.mean(0)


def _log_deviation(errors: Tensor) -> Tensor:
    """Of ``errors [n, m]``. Their quantile holds for any shape, and their mean square steadies it."""
    by_quantile, by_square = errors.quantile(WITHIN_TWO, 0) / 2, errors.square().mean(0).sqrt()
    return (by_quantile * by_square + 1e-12).log() / 2
