"""What training and evaluation measure."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightmeta.functional import episode_index


class Scores(NamedTuple):
    """Raw, undiscounted results, one row for each trial.

    Attributes:
        task_id: ``[trials]``, the task's place in its split.
        returns: ``[trials, episodes]``.
        success: ``[trials]``, 1 if the last episode ever raised the flag; NaN if the env has no flag.
            Under a test protocol it is the share of the scored episodes that did.
    """

    task_id: Tensor
    returns: Tensor
    success: Tensor

    def summary(self) -> dict[str, float]:
        """Means over the trials, under the names that the logs use."""
        by_episode = self.returns.mean(0).tolist()
        summary = {"return": sum(by_episode)}
        if len(by_episode) > 1:
            summary |= {f"return_episode_{number}": value for number, value in enumerate(by_episode, 1)}
        if not self.success.isnan().all():
            summary["success_rate"] = self.success.nan_to_num().mean().item()
        return summary


def score(trials: Mapping[str, Tensor]) -> Scores:
    """Score a batch of whole trials ``[trials, time]``."""
    valid = trials["valid"]
    episode = episode_index(trials["episode_start"] & valid)
    last = int(episode.max())
    reward = trials["reward"].double() * valid
    returns = reward.new_zeros(len(reward), last + 1).scatter_add_(1, episode, reward)
    # A protocol may score several episodes. Each counts once, however long its flag stays up.
    scored = valid & trials.get("scored", episode == last)
    flags = trials["success"].where(scored, torch.nan)
    raised, counted = (
        torch.zeros_like(returns).scatter_reduce_(1, episode, column.double(), "amax")
        for column in (flags > 0, scored)
    )
    success = (raised.sum(1) / counted.sum(1)).where(~flags.isnan().all(1), torch.nan)
    return Scores(trials["task_id"][:, 0], returns, success)


class TrialScores(Metric):
    """Gathers the scores of trials from every batch and rank."""

    full_state_update = False
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", default=[], dist_reduce_fx="cat")

    def update(self, trials: Mapping[str, Tensor]) -> None:
        """Add ``trials``. A rank that has none passes an empty batch, and still joins the gather."""
        rows = torch.zeros(0, dtype=torch.float64, device=self.device)
        if len(trials):
            rows = torch.column_stack([column.double() for column in score(trials)])
            # Flat, because an empty rank cannot know the width.
            rows = torch.column_stack([rows.new_full((len(rows),), rows.shape[1] + 1), rows]).flatten()
        self.rows.append(rows)

    def compute(self) -> Tensor:
        flat = dim_zero_cat(self.rows).cpu()
        rows = flat.view(-1, int(flat[0]))[:, 1:]
        return rows[rows[:, 0].argsort(stable=True)]

    def scores(self) -> Scores:
        rows = self.compute()
        return Scores(rows[:, 0].long(), rows[:, 1:-1], rows[:, -1])


class RunningMeans:
    """Averages the metrics of many updates on the device, so that logging reads it once."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, ...], tuple[Tensor, int]] = {}

    def add(self, names: tuple[str, ...], values: Tensor) -> None:
        total, count = self._totals.get(names, (0, 0))
        self._totals[names] = (values + total, count + 1)

    def means(self) -> dict[str, float]:
        return {
            name: value / count
            for names, (total, count) in self._totals.items()
            for name, value in zip(names, total.tolist(), strict=True)
        }

    def clear(self) -> None:
        self._totals.clear()

    def checksum(self) -> Tensor | int:
        """A number that is finite if every metric is."""
        return sum(total.sum() for total, _ in self._totals.values())
