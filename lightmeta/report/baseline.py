"""Whether an agent beat the controller that the user already has, and where it did not."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np

from lightmeta.report.parameters import is_number, telling_names
from lightmeta.report.statistics import Estimate, estimate, over_seeds_and_tasks
from lightmeta.wording import number, with_minus, writer

# A parameter's range is judged in so many parts, each with at least so many tasks.
PARTS, LEAST_TASKS = 5, 4


class Contest(NamedTuple):
    """Test returns per trial, with 95% intervals.

    Attributes:
        gain: The agent's minus the baseline's, on the same tasks and starts.
        behind: For each parameter, where the agent earned no more: ranges as ``[low, high]``, or words.
    """

    baseline: Estimate
    gain: Estimate
    behind: dict[str, list[Any]]

    @classmethod
    def of_agent(cls, agent: np.ndarray, baseline: np.ndarray, tasks: Sequence[Mapping[str, Any]]) -> Self:
        """For one trained agent, from returns that are ``[n]`` independent draws, in these ``tasks``."""
        return cls(estimate(baseline), estimate(agent - baseline), _behind(agent - baseline, tasks))

    @classmethod
    def of_seeds(
        cls, agents: np.ndarray, baseline: np.ndarray, tasks: Sequence[Mapping[str, Any]], *, sampled: bool
    ) -> Self:
        """For a learner, from ``agents [seeds, tasks]`` and ``baseline [tasks]``."""
        own = estimate(baseline) if sampled else Estimate(*[baseline.mean()] * 3)
        gain = over_seeds_and_tasks(agents - baseline, sampled=sampled)
        return cls(own, gain, _behind(agents.mean(0) - baseline, tasks))

    def to_dict(self) -> dict[str, Any]:
        return {"baseline": self.baseline.to_dict(), "gain_over_baseline": self.gain.to_dict()}

    def sentences(self) -> str:
        theirs, gain, low, high = map(float, [self.baseline.value, *self.gain])
        written = writer([theirs, theirs + gain, low, high], grouped=True)
        returns = f"{written(theirs + gain)} per trial against {written(theirs)}"
        if math.isnan(low):
            text = f"There is too little for a verdict on the baseline: the agent earned {returns}."
        else:
            outcome = "beat" if low > 0 else "lost to" if high < 0 else "did not clearly beat"
            interval = f"95% interval of the gain {written(low)} to {written(high)}"
            text = f"The agent {outcome} the baseline: {returns} ({interval})."
        places = [f"{name} {' or '.join(map(_said, own))}" for name, own in self.behind.items() if own]
        if places:
            return f"{with_minus(text)} It did no better for {'; or for '.join(places)}."
        everywhere = f" It was ahead over the whole range of {', '.join(self.behind)}."
        return with_minus(text) + everywhere * bool(self.behind and low > 0)


def _said(place: Any) -> str:
    if isinstance(place, str):
        return place
    low, high = (with_minus(number(end)) for end in place)
    return f"at {low}" if low == high else f"from {low} to {high}"


def _behind(gains: np.ndarray, tasks: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = telling_names(tasks, gains)
    return {name: _places([task.get(name) for task in tasks], gains) for name in names}


def _places(values: list[Any], gains: np.ndarray) -> list[Any]:
    numeric = all(map(is_number, values))
    known = np.array(values if numeric else [*map(str, values)])
    distinct = np.unique(known)
    few = not numeric or len(distinct) <= PARTS
    parts = np.array_split(distinct, len(distinct) if few else min(PARTS, max(2, len(known) // LEAST_TASKS)))
    runs = groupby(parts, lambda part: gains[np.isin(known, part)].mean() <= 0)
    lost = [np.concatenate([*own]).tolist() for is_lost, own in runs if is_lost]
    return [[own[0], own[-1]] for own in lost] if numeric else [word for own in lost for word in own]
