"""Where along each parameter an agent keeps its limits, beats the baseline, and raises its flag."""

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from lightmeta.wording import number, with_minus

Row = dict[str, Any]


class TrustMap(NamedTuple):
    """The outcome of a sweep.

    Attributes:
        rows: Those of ``trust.csv``, in the order of each parameter's values.
        trained: Each parameter's range in training, where that is known.
        refused: The parameters and values that the env did not run.
    """

    rows: list[Row]
    trained: dict[str, tuple[float, float]]
    limits: dict[str, float]
    refused: list[tuple[str, Any]]

    @property
    def by_parameter(self) -> dict[str, list[Row]]:
        return {name: [*own] for name, own in groupby(self.rows, lambda row: row["parameter"])}

    def summary(self) -> dict[str, dict[str, str]]:
        """For each parameter, the values at which each good thing held, in words."""
        tests: dict[str, Callable[[Row], bool]] = {"tried": lambda _: True}
        if self.limits:
            tests["limits kept"] = lambda row: all(
                row[f"cost.{n}"] <= most for n, most in self.limits.items()
            )
        if any("baseline_return" in row for row in self.rows):
            tests["beats baseline"] = lambda row: row["return"] > row.get("baseline_return", float("inf"))
        if "out_of_range" in self.rows[0]:
            tests["mostly unflagged"] = lambda row: row["out_of_range"] < 0.5
        return {
            name: (
                {"trained on": _span(*self.trained[name]) if name in self.trained else "–"}
                if self.trained
                else {}
            )
            | {heading: _where(own, holds) for heading, holds in tests.items()}
            for name, own in self.by_parameter.items()
        }


def _span(low: float, high: float) -> str:
    return with_minus(number(low) if low == high else f"{number(low)} to {number(high)}")


def _where(rows: list[Row], holds: Callable[[Row], bool]) -> str:
    stretches = [[row["value"] for row in own] for is_good, own in groupby(rows, holds) if is_good]
    return ", ".join(_span(values[0], values[-1]) for values in stretches) or "nowhere"
