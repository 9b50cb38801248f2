"""The scores and losses of held-out trials."""

from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightmeta.constraints import episode_costs
from lightmeta.functional.sequences import episode_index
from lightmeta.spec import COST, INFO, Limits
from lightmeta.training.ranks import Ranks

MOST_INFOS = 32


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

    def by_task(self) -> tuple[list[int], Tensor]:
        """The ids of the tasks, and each one's mean returns ``[tasks, episodes]``."""
        ids = self.task_id.unique().tolist()
        return ids, torch.stack([self.returns[self.task_id == each].mean(0) for each in ids])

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

    def __init__(self, *, gathers: bool = True) -> None:
        super().__init__(sync_on_compute=gathers)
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


class Evaluation:
    """One pass over a split, summed up over its batches and, if it ``gathers``, over the ranks."""

    def __init__(self, device: torch.device, *, gathers: bool = True) -> None:
        self._scores = TrialScores(gathers=gathers).to(device)
        self._losses: list[tuple[int, dict[str, float]]] = []
        self._infos: list[tuple[str, float, int]] = []
        self._costs: list[tuple[int, list[float]]] = []

    def add(self, trials: Mapping[str, Tensor], losses: Mapping[str, Tensor]) -> None:
        self._scores.update(trials)
        if len(trials):
            self._losses.append((len(trials), {name: float(loss) for name, loss in losses.items()}))
            if COST in trials:
                sums = episode_costs(trials[COST], trials["episode_start"]).mean(1)
                self._costs += zip(trials["task_id"][:, 0].tolist(), sums.tolist(), strict=True)
            for name, column in ((name, each) for name, each in trials.items() if name.startswith(INFO)):
                known = column[trials["valid"] & column.isfinite()]
                self._infos += [(name, float(known.sum()), len(known))] * bool(len(known))

    def costs(self, limits: Limits, ranks: Ranks) -> dict[str, Tensor]:
        """For each of the ``limits``, its sum in a mean episode of each trial, in the order of the scores."""
        rows = sorted((each for rank in ranks.share(self._costs) for each in rank), key=itemgetter(0))
        columns = torch.tensor([sums for _, sums in rows], dtype=torch.float64).T if rows else ()
        return {name: column for (name, _), column in zip(limits, columns, strict=False)}

    def info_means(self, ranks: Ranks) -> dict[str, float]:
        """The mean of each of the first numbers in the env's ``info``, over the steps that had it."""
        totals: dict[str, tuple[float, int]] = {}
        for name, total, count in (each for rank in ranks.share(self._infos) for each in rank):
            before = totals.get(name, (0, 0))
            totals[name] = before[0] + total, before[1] + count
        return {name: total / count for name, (total, count) in [*totals.items()][:MOST_INFOS]}

    def finish(self, ranks: Ranks) -> tuple[Scores, dict[str, float]]:
        """Every trial's scores, and the mean of each loss with their sum as ``loss``."""
        scores, batches = self._scores.scores(), [each for rank in ranks.share(self._losses) for each in rank]
        total = sum(size for size, _ in batches)
        means = {name: sum(size * each[name] for size, each in batches) / total for name in batches[0][1]}
        return scores, {"loss": sum(means.values()), **means} if means else {}
