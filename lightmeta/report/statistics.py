"""Summaries over seeds, with percentile-bootstrap intervals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000
CURVE_POINTS = 200


class Estimate(NamedTuple):
    """A statistic and its 95% interval. The bounds are NaN where there is only one run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_of_runs(values: np.ndarray) -> np.ndarray:
    return values.mean(0)


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all ``values``. One that straddles a quartile counts in part."""
    ordered = np.sort(values, axis=None)
    return np.diff(np.linspace(0, 1, len(ordered) + 1).clip(0.25, 0.75)) @ ordered * 2


def estimate(runs: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray] = mean_of_runs) -> Estimate:
    """``statistic`` of ``runs [runs, ...]``. Whole runs are resampled, since a run's tasks share its luck."""
    value = statistic(runs)
    if len(runs) == 1:
        return Estimate(value, value * np.nan, value * np.nan)
    picks = np.random.default_rng(0).integers(len(runs), size=(RESAMPLES, len(runs)))
    low, high = np.quantile([statistic(runs[pick]) for pick in picks], [0.025, 0.975], axis=0)
    return Estimate(value, low, high)


def mean_curve(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, Estimate]:
    """The steps ``[n]`` and the mean of ``curves``, each ``[length, 2]``. A run counts as far as it got."""
    ends = np.array([curve[-1, 0] for curve in curves])
    logged = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    steps = logged if len(logged) <= CURVE_POINTS else np.linspace(logged[0], logged[-1], CURVE_POINTS)
    values = np.array([np.interp(steps, *curve.T) for curve in curves])
    # Whole trials take runs past their budget by slightly different amounts, which is no dropping out.
    reach = np.where(ends >= 0.98 * ends.max(), ends.max(), ends)
    parts, start = [], -np.inf
    for end in np.unique(reach):
        parts.append(estimate(values[reach >= end][:, (start < steps) & (steps <= end)]))
        start = end
    return steps, Estimate(*map(np.concatenate, zip(*parts, strict=True)))
