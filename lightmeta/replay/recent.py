"""The last few trials, as they came."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from lightmeta.functional.sequences import widened
from lightmeta.spec import Steps

# Enough for a probe, and little beside a replay.
MOST_TRIALS, MOST_NUMBERS = 512, 2**23
# So many are kept whatever their size, if need be only their first steps.
LEAST_TRIALS = 16


class RecentTrials:
    """Holds whole batches on the CPU, and drops the oldest once the others are enough."""

    def __init__(self) -> None:
        self._batches: list[Steps] = []
        self._sizes: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return sum(trials for trials, _ in self._sizes)

    def add(self, trials: Steps) -> None:
        """Keep ``trials [trials, time]``, or a part if they are many or large."""
        width = sum(column[0, 0].numel() for column in trials.columns().values())
        trials = trials[:, : max(1, MOST_NUMBERS // (LEAST_TRIALS * width))]
        numbers = width * trials.valid.shape[1]
        kept = trials[: min(MOST_TRIALS, max(LEAST_TRIALS, MOST_NUMBERS // numbers))].map(
            lambda x: x.to("cpu", copy=True)
        )
        self._batches.append(kept)
        self._sizes.append((len(kept.valid), len(kept.valid) * numbers))
        while len(self) - self._sizes[0][0] >= LEAST_TRIALS and (
            len(self) - self._sizes[0][0] >= MOST_TRIALS or sum(n for _, n in self._sizes) > MOST_NUMBERS
        ):
            del self._batches[0], self._sizes[0]

    def fill(self, batches: Iterable[Steps]) -> None:
        """Add ``batches``, but ask for no more of them once it is full."""
        for trials in batches:
            had = len(self)
            self.add(trials)
            if len(self) < had + len(trials.valid):
                break

    def joined(self, *others: "RecentTrials") -> Steps:
        """All of them and then those of any ``others``, padded to the longest."""
        batches = [batch for each in (self, *others) for batch in each._batches]  # noqa: SLF001
        longest = max(batch.valid.shape[1] for batch in batches)
        columns = [batch.map(partial(widened, width=longest)).columns() for batch in batches]
        shared = [name for name in columns[0] if all(name in each for each in columns)]
        return Steps(**{name: torch.cat([each[name] for each in columns]) for name in shared})

    def state_dict(self) -> dict[str, Any]:
        return {"batches": [batch.columns() for batch in self._batches]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches, self._sizes = [], []
        for columns in state["batches"]:
            self.add(Steps(**columns))
