"""Summaries over seeds, with Student's t intervals."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit  # Student's quantiles. scipy.stats takes a second more to import.

CURVE_POINTS = 200
mean_of_runs: Callable[[np.ndarray], Any] = partial(np.mean, axis=0)


class Estimate(NamedTuple):
    """A statistic and its 95% interval. The bounds are NaN where there is only one run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def to_dict(self) -> dict[str, float | None]:
        numbers = (None if np.isnan(number) else float(number) for number in self)
        return dict(zip(("mean", "low", "high"), numbers, strict=True))


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all ``values``. One that straddles a quartile counts in part."""
    ordered = np.sort(values, axis=None)
    return np.diff(np.linspace(0, 1, len(ordered) + 1).clip(0.25, 0.75)) @ ordered * 2


def estimate(runs: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray] = mean_of_runs) -> Estimate:
    """``statistic`` of ``runs [runs, ...]``.

    The standard error is the jackknife's, over whole runs, since a run's tasks share its luck. A percentile
    bootstrap of three seeds would cover the truth only three times in four.
    """
    value, count = statistic(runs), len(runs)
    if count == 1:
        return Estimate(value, value * np.nan, value * np.nan)
    without_one = [statistic(np.delete(runs, index, 0)) for index in range(count)]
    margin = stdtrit(count - 1, 0.975) * np.sqrt(count - 1) * np.std(without_one, axis=0)
    return Estimate(value, value - margin, value + margin)


def over_seeds_and_tasks(scores: np.ndarray, *, sampled: bool) -> Estimate:
    """The mean of ``scores [seeds, tasks, ...]``, with the luck of the seeds, and of ``sampled`` tasks.

    The two margins add in squares (Banerjee, 1961). Welch's freedom would be too sure with two or three of
    either. With only one there is no interval.
    """
    mean, samples = scores.mean((0, 1)), [scores.mean(1), *[scores.mean(0)] * sampled]
    variances = (each.var(0, ddof=1) / len(each) if len(each) > 1 else np.nan for each in samples)
    quantiles = (stdtrit(len(each) - 1, 0.975) for each in samples)
    margin = np.sqrt(sum(t**2 * variance for t, variance in zip(quantiles, variances, strict=True)))
    return Estimate(mean, mean - margin, mean + margin)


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
