"""How a setting follows a run's budget. A class names a rule for each in its ``follows_budget``.

A rule takes the value that a config gives for its own budget, and the run's budget as a share of that.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Rule = Callable[[Any, float], Any]
Rules = Mapping[str, Rule]

# A shortened run makes at most so many times the updates for each step.
MOST_REUSE = 6
# Where `root_ratio` stops rising.
MOST_ROOT_RATIO = 0.12


def reuse(share: float) -> float:
    """How many times as much a run learns from each step: a quarter of the steps get half of the updates."""
    return min(max(share**-0.5, 1), MOST_REUSE)


def schedule(steps: int, share: float) -> int:
    """It stretches and shrinks with the run."""
    return max(1, round(share * steps))


def warmup(steps: int, share: float) -> int:
    """It only shrinks."""
    return round(min(share, 1) * steps)


def update_ratio(ratio: float, share: float) -> float:
    """It rises in a shorter run, up to one update for each step."""
    return ratio if share >= 1 else float(f"{max(ratio, min(reuse(share) * ratio, 1)):.3g}")


def root_ratio(ratio: float, share: float) -> float:
    """Four times the steps get twice the updates, in a longer run too."""
    return float(f"{min(ratio / share**0.5, max(ratio, MOST_ROOT_RATIO)):.3g}")


def widths(sizes: Sequence[int], share: float) -> list[int]:
    """They double for 64 times the steps, in multiples of 8 and within a half to four times."""
    factor = min(max(share ** (1 / 6), 0.5), 4)
    return [size if size % 8 else max(8, 8 * round(factor * size / 8)) for size in sizes]


def rules_of(cls: type) -> Rules:
    """Those of a class and of its bases."""
    tables = (vars(base).get("follows_budget", {}) for base in reversed(cls.__mro__))
    return {name: rule for table in tables for name, rule in table.items()}
