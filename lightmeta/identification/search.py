"""The parameters under which a log is likeliest, and how far such estimates miss on simulated logs."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightmeta.identification.dynamics import Dynamics, Moves

CANDIDATES, LEAST_ROUNDS = 64, 5
# The likelihood is tempered until so many candidates count, and the next are drawn so much wider.
LEAST_ELITE, WIDENING = 8, 1.5
# A parameter with no more values than this takes only those.
MOST_CHOICES = 16
MOST_STEPS = 4096
# The share of simulated logs that lie within two deviations, and that are not flagged.
COVERED, EXPLAINED = 0.975, 0.99


class Prior:
    """The range of each parameter, from ``tasks [n, task_size]`` that are drawn from it."""

    def __init__(self, tasks: Tensor) -> None:
        self.tasks, (self.low, self.high), self.spread = tasks, tasks.aminmax(dim=0), tasks.std(0)
        values = [column.unique() for column in tasks.T]
        self.choices = {index: each for index, each in enumerate(values) if len(each) <= MOST_CHOICES}

    def nearest(self, tasks: Tensor) -> Tensor:
        """``tasks [n, task_size]``, moved into the ranges and onto the choices."""
        tasks = tasks.clamp(self.low, self.high)
        for index, values in self.choices.items():
            tasks[:, index] = values[(tasks[:, index, None] - values).abs().argmin(1)]
        return tasks


class Fit(NamedTuple):
    """Each log's ``mean`` and ``std [..., task_size]``, readings' ``misfit [..., size]``, and ``steps``."""

    mean: Tensor
    std: Tensor
    misfit: Tensor
    steps: Tensor

    @classmethod
    def of(cls, logs: Sequence[Moves], model: Dynamics, prior: Prior) -> Self:
        return cls(*map(torch.stack, zip(*(_search(log, model, prior) for log in logs), strict=True)))


def _search(log: Moves, model: Dynamics, prior: Prior) -> Fit:
    """The cross-entropy method, which weighs all candidates so far by their likelihood."""
    count, size = len(log.clock), len(prior.low)
    rows = torch.linspace(0, count - 1, min(count, MOST_STEPS)).long()
    code, change = model.code(log, rows), log.change[rows]
    tasks, scores = torch.empty(0, size), torch.empty(0)
    fresh = prior.tasks[torch.randint(len(prior.tasks), (CANDIDATES,))]
    for _ in range(LEAST_ROUNDS + size // 2):
        # A few at a time stay in the processor's cache.
        terms = (
            torch.add(*model.surprise(code, change, some[:, None])).sum((1, 2)) for some in fresh.split(8)
        )
        tasks, scores = torch.cat([tasks, fresh]), torch.cat([scores, -torch.cat([*terms])])
        weights = _tempered(scores.nan_to_num(-torch.inf))
        mean = weights @ tasks
        centred = (tasks - mean) * weights.sqrt().unsqueeze(1)
        # Mixing the candidates keeps their correlations. The rest keeps every direction open.
        own = 0.3 * centred.norm(dim=0).maximum(0.01 * prior.spread) * torch.randn(CANDIDATES, size)
        fresh = prior.nearest(mean + WIDENING * torch.randn(CANDIDATES, len(tasks)) @ centred + own)
    misfit = model.surprise(code, change, tasks[scores.argmax()])[0].mean(0)
    return Fit(mean.clamp(prior.low, prior.high), centred.norm(dim=0), misfit, torch.tensor(len(rows)))


def _tempered(scores: Tensor) -> Tensor:
    """The sharpest softmax of ``scores [n]``, up to the true one, in which ``LEAST_ELITE`` count."""
    weights = (torch.logspace(0, -24, 49, base=2).unsqueeze(1) * (scores - scores.max())).softmax(1)
    enough = weights.square().sum(1) <= 1 / LEAST_ELITE
    return weights[enough.int().argmax() if enough.any() else -1]


class Calibration:
    """What the ``fit`` of simulated logs, with these true ``tasks [logs, task_size]``, says of real ones."""

    def __init__(self, fit: Fit, tasks: Tensor, prior: Prior) -> None:
        self.prior, errors = prior, (fit.mean - tasks).abs()
        # The model's own error does not shrink with a log's length, so each spread has a floor.
        floors = torch.logspace(-3, 0, 16).view(-1, 1, 1) * prior.spread + 1e-30
        stds = fit.std.hypot(floors)
        likelihoods = -(errors / stds).square().mean(1).clamp(min=1e-2).log() / 2 - stds.log().mean(1)
        self.floor = floors[:, 0].take_along_dim(likelihoods.argmax(0, keepdim=True), 0)[0]
        self.gain = ((errors / fit.std.hypot(self.floor)).quantile(COVERED, 0) / 2).clamp(min=0.5)
        self.steps, self.usual = fit.steps.float().median(), fit.misfit.log().median(0).values
        self.unit = fit.misfit.log().std(0).clamp(min=1e-3)
        self.limit = self._excess(fit).quantile(EXPLAINED)

    def _excess(self, fit: Fit) -> Tensor:
        """``[logs]``: by how many deviations the worst reading's misfit lies above the usual one."""
        wider = (self.steps / fit.steps).clamp(min=1).sqrt()
        return ((fit.misfit.log() - self.usual) / self.unit).amax(1) / wider

    def applied(self, fit: Fit) -> tuple[Tensor, Tensor]:
        """The honest ``std [logs, task_size]``, and ``[logs]`` whether no task in the range explains each."""
        flags, std = ~(self._excess(fit) <= self.limit), self.gain * fit.std.hypot(self.floor)
        # Where the model is wrong, its likelihood says nothing.
        return std.maximum(flags.unsqueeze(1) * self.prior.spread), flags
