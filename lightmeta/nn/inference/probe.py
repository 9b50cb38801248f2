"""A read-out of the true task from an agent's memory. It is solved for, and so has no gradient."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

FOLDS, RANDOM_FEATURES = 5, 192
# The ridge penalties that are tried, for each row. The last leaves only the mean.
PENALTIES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 1e9)
# A feature counts up to this many deviations from its mean.
REACH = 6.0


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
    tasks that it has not seen, so what the memory cannot tell keeps the spread of the training tasks.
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

    def forward(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Both ``[..., task_size]``, for ``memory [..., size]``."""
        features = self.features(memory)
        share = (features @ self.spread_weights + self.log_spread).clamp(max=0).exp()
        return self.prior_mean + self.prior_spread * (features @ self.mean_weights), self.prior_spread * share

    @classmethod
    def fitted(cls, memory: Tensor, task: Tensor, groups: Tensor) -> Self:
        """For ``memory [n, size]`` and ``task [n, task_size]``. Each of ``groups [n]`` is held out whole."""
        generator, size, spread = torch.Generator().manual_seed(0), memory.shape[1], memory.std(0)
        count = min(RANDOM_FEATURES, len(memory) // 8)
        probe = cls({"centre": memory.mean(0), "feature_mean": torch.zeros(())})
        probe._keep(
            scale=torch.where(spread > 1e-6, 1 / spread, 0),
            projection=torch.randn(size, count, generator=generator) / size**0.5,
            offset=torch.randn(count, generator=generator),
        )
        features, task = probe.features(memory).double(), task.double()
        centred = features - features.mean(0)
        ridges = [Ridge(centred[:, :width], groups % FOLDS) for width in (size, None)]

        def fit(targets: Tensor) -> tuple[Tensor, Tensor]:
            """With few tasks, the random features only add noise."""
            (plain, first), (richer, second) = (ridge.fit(targets) for ridge in ridges)
            suffices = (first - targets).square().sum(0) <= (second - targets).square().sum(0)
            return pad(plain, (0, 0, 0, count)).where(suffices, richer), first.where(suffices, second)

        prior_mean, prior_spread = task.mean(0), task.std(0, correction=0)
        standard = (task - prior_mean) / prior_spread.where(prior_spread > 0, 1)
        mean_weights, predicted = fit(standard)
        error = (predicted - standard).abs()
        # In logarithms, since errors shrink manifold over a trial. One near 0 says little of the spread.
        size_of_error = (error + 0.2 * error.mean(0) + 1e-6).log()
        spread_weights, predicted = fit(size_of_error - size_of_error.mean(0))
        # So that the held-out errors, in units of their spreads, have a mean square of 1.
        log_spread = ((error / predicted.exp()).square().mean(0) + 1e-12).log() / 2
        probe._keep(feature_mean=features.mean(0), prior_mean=prior_mean, prior_spread=prior_spread)
        probe._keep(mean_weights=mean_weights, spread_weights=spread_weights, log_spread=log_spread)
        return probe
