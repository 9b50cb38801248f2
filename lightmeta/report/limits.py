"""Whether an agent kept the user's limits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lightmeta.report.statistics import Estimate, estimate
from lightmeta.wording import number, with_minus, writer


class Standing(NamedTuple):
    """A constraint's mean sum in a test episode, with its 95% interval, beside the ``baseline``'s.

    Attributes:
        broken: How many of the ``agents`` had a mean above the limit.
    """

    name: str
    limit: float
    cost: Estimate
    baseline: float | None
    broken: int
    agents: int = 1

    @classmethod
    def of_agent(cls, name: str, limit: float, costs: np.ndarray, baseline: float | None) -> Self:
        """From ``costs`` that are ``[n]`` independent draws."""
        return cls(name, limit, _not_below_zero(estimate(costs), costs), baseline, int(costs.mean() > limit))

    @classmethod
    def of_seeds(cls, name: str, results: Sequence[Mapping[str, Any]]) -> Self:
        """From the ``result.json`` of each. The interval is over the seeds, unless there is only one."""
        entries = [result["constraints"][name] for result in results]
        means = np.array([entry["mean"] for entry in entries], dtype=float)
        own = np.array([entries[0][key] for key in ("mean", "low", "high")], dtype=float)
        cost = _not_below_zero(estimate(means), means) if len(means) > 1 else Estimate(*own)
        baseline = results[0].get("baseline_constraints", {}).get(name)
        broken = sum(not entry["kept"] for entry in entries)
        return cls(name, entries[0]["limit"], cost, baseline, broken, len(entries))

    def to_dict(self) -> dict[str, Any]:
        return {"limit": self.limit, **self.cost.to_dict(), "kept": not self.broken}

    @property
    def figure(self) -> str:
        """The mean, and any interval in brackets."""
        mean, low, high = map(float, self.cost)
        written = writer([mean, low, high, self.limit], grouped=True)
        return with_minus(
            written(mean) + ("" if math.isnan(low) else f" ({written(low)} to {written(high)})")
        )

    @property
    def outcome(self) -> str:
        if self.agents == 1:
            return "NOT kept" if self.broken else "kept"
        every = f"kept by all {self.agents} seeds"
        return f"NOT kept by {self.broken} of {self.agents} seeds" if self.broken else every

    def sentence(self) -> str:
        figure = self.figure.replace("(", "(95% interval ")
        limit = with_minus(number(self.limit))
        text = f"The limit of {limit} on {self.name} was {self.outcome}: the mean episode had {figure}."
        if not self.broken and self.cost.high > self.limit:
            text += " The test is too small to rule out that it lies above."
        return (
            text if self.baseline is None else f"{text} The baseline had {with_minus(number(self.baseline))}."
        )


def standings_of(results: Sequence[Mapping[str, Any]]) -> list[Standing]:
    """Of seeds with these ``result.json``, the broken limits first."""
    names = results[0].get("constraints", {}) if results else ()
    found = [Standing.of_seeds(name, results) for name in names]
    return sorted(found, key=lambda standing: not standing.broken)


def limit_entries(standings: Sequence[Standing]) -> dict[str, Any]:
    """Their part of ``result.json`` or ``comparison.json``."""
    entries = {
        "constraints": {each.name: each.to_dict() for each in standings},
        "baseline_constraints": {each.name: each.baseline for each in standings if each.baseline is not None},
    }
    return {key: entry for key, entry in entries.items() if entry}


def _not_below_zero(found: Estimate, costs: np.ndarray) -> Estimate:
    return found._replace(low=np.maximum(found.low, 0)) if costs.min() >= 0 else found
