"""Whether adapting paid."""

import math
from typing import NamedTuple, Self

import numpy as np

from lightmeta.report.statistics import Estimate, over_seeds_and_tasks


class Verdict(NamedTuple):
    """Test returns per trial, with 95% intervals. ``gain`` is adaptive minus memoryless, paired by task."""

    adaptive: Estimate
    memoryless: Estimate
    told: Estimate
    gain: Estimate
    seeds: int

    @classmethod
    def of(cls, adaptive: np.ndarray, memoryless: np.ndarray, told: np.ndarray) -> Self:
        """For returns ``[seeds, tasks]``."""
        first, second, third, gain = map(
            over_seeds_and_tasks, (adaptive, memoryless, told, adaptive - memoryless)
        )
        return cls(first, second, third, gain, len(adaptive))

    def to_dict(self) -> dict[str, dict[str, float | None]]:
        def plain(found: Estimate) -> dict[str, float | None]:
            numbers = (None if np.isnan(number) else float(number) for number in found)
            return dict(zip(("mean", "low", "high"), numbers, strict=True))

        return {name: plain(getattr(self, name)) for name in ("adaptive", "memoryless", "told", "gain")}

    def sentence(self) -> str:
        gain, low, high = map(float, self.gain)
        # Three digits of the largest of them.
        largest = np.nanmax(np.abs([gain, low, high]))
        places = max(0, 2 - math.floor(math.log10(largest))) if largest else 0

        def written(number: float) -> str:
            return f"{number:z,.{places}f}".replace("-", "−")

        opening = (
            "Adapting paid"
            if low > 0
            else "Adapting did harm"
            if high < 0
            else "Adapting did not clearly pay"
        )
        amount = f"{written(abs(gain))} {'more' if gain >= 0 else 'less'} per trial"
        interval = (
            "no interval"
            if math.isnan(low)
            else f"95% interval of the gain {written(low)} to {written(high)}"
        )
        seeds = f"{self.seeds} seeds" if self.seeds > 1 else "one seed, so without the luck of training"
        return f"{opening}: with its memory the agent earned {amount} than without ({interval}; {seeds})."
