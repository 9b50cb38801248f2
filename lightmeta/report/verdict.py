"""Whether adapting paid."""

import math
from typing import NamedTuple, Self

import numpy as np

from lightmeta.report.baseline import Contest
from lightmeta.report.statistics import Estimate, over_seeds_and_tasks
from lightmeta.wording import with_minus, writer


class Verdict(NamedTuple):
    """Test returns per trial, with 95% intervals. ``gain`` is adaptive minus memoryless, paired by task.

    ``contest`` sets the adaptive agent against the user's baseline, if there is one.
    """

    adaptive: Estimate
    memoryless: Estimate
    told: Estimate
    gain: Estimate
    seeds: int
    contest: Contest | None = None

    @classmethod
    def of(cls, adaptive: np.ndarray, memoryless: np.ndarray, told: np.ndarray, *, sampled: bool) -> Self:
        """For returns ``[seeds, tasks]``, on tasks that were ``sampled``, or else are all that matter."""
        first, second, third, gain = (
            over_seeds_and_tasks(each, sampled=sampled)
            for each in (adaptive, memoryless, told, adaptive - memoryless)
        )
        return cls(first, second, third, gain, len(adaptive))

    def to_dict(self) -> dict[str, dict[str, float | None]]:
        own = {name: getattr(self, name).to_dict() for name in ("adaptive", "memoryless", "told", "gain")}
        return own | (self.contest.to_dict() if self.contest else {})

    def sentence(self) -> str:
        gain, low, high = map(float, self.gain)
        written = writer([gain, low, high], grouped=True)
        side = "more" if gain >= 0 else "less"
        amount = f"with its memory the agent earned {written(abs(gain))} {side} per trial"
        if math.isnan(low):
            lone = "seed" if self.seeds == 1 else "sampled task"
            return f"One {lone} gives no verdict: {amount} than without, which may be chance."
        opening = "paid" if low > 0 else "did harm" if high < 0 else "did not clearly pay"
        interval = f"95% interval of the gain {with_minus(written(low))} to {with_minus(written(high))}"
        return f"Adapting {opening}: {amount} than without ({interval}; {self.seeds} seeds)."
