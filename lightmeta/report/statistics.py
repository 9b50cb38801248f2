"""Summaries over seeds, with Student's t intervals."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit  # Student's quantiles. scipy.stats takes a second more to import.

CURVE_POINTS = 200
# Fewer test tasks than this are taken to be all that there are, as with two directions.
SAMPLE_OF_TASKS = 10
mean_of_runs: Callable[[np.ndarray], Any] = partial(np.mean, axis=0)


class Estimate(NamedTuple):
    """A statistic and its 95% interval. The bounds are NaN where there is only one run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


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


def over_seeds_and_tasks(scores: np.ndarray) -> Estimate:
    """The mean of ``scores [seeds, tasks]``, whose interval counts the luck of both, with Welch's freedom."""
    by_seed, by_task = scores.mean(1), scores.mean(0)
    samples = [by_seed, by_task] if len(by_task) >= SAMPLE_OF_TASKS or len(by_seed) == 1 else [by_seed]
    parts = [(each.var(ddof=1) / len(each), len(each) - 1) for each in samples if len(each) > 1]
    mean, variance, margin = scores.mean(), sum(part for part, _ in parts), 0.0 if parts else np.nan
    if variance:
        margin = stdtrit(variance**2 / sum(part**2 / freedom for part, freedom in parts), 0.975) * np.sqrt(
            variance
        )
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
