"""The figures that compare groups of runs."""

import textwrap
from collections.abc import Sequence
from itertools import cycle, zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lightmeta.report.parameters import is_number, telling_names
from lightmeta.report.runs import Group
from lightmeta.report.statistics import Estimate, estimate, mean_curve
from lightmeta.wording import label

STYLES = ["--", "-.", ":"]
TREND_POINTS = 8
BASELINE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.2}
LIMIT: dict[str, Any] = {"color": "firebrick", "linestyle": ":", "linewidth": 1.5}
# The characters that fit across a figure.
TITLE_WIDTH = 85


def _band(axes: Axes, x: np.ndarray, found: Estimate, index: int, **style: Any) -> Any:
    axes.fill_between(x, found.low, found.high, color=f"C{index}", alpha=0.2, linewidth=0)
    return axes.plot(x, found.value, color=f"C{index}", linestyle=["-", *STYLES][index // 10 % 4], **style)[0]


def compare(groups: Sequence[Group]) -> Figure:
    """Learning curves and return by episode, for groups that share a problem."""
    results = [run.result for group in groups for run in group.finished if run.result]
    by_episode = any(len(result["returns_by_episode"]) > 1 for result in results)
    figure = Figure(figsize=(9, 3.8 + 0.22 * len(groups)), layout="constrained")
    panels = figure.subplots(1, 1 + by_episode, squeeze=False, width_ratios=[3, 2][: 1 + by_episode])[0]
    legend = {}
    for index, group in enumerate(groups):
        if curves := [run.curve for run in group.runs if len(run.curve)]:
            steps, found = mean_curve(curves)
            marker = "." if len(steps) < 3 else None
            legend[group.label] = _band(panels[0], steps, found, index, marker=marker)
        returns = np.array([run.result["returns_by_episode"] for run in group.runs if run.result])
        if by_episode and returns.size:
            episodes = np.arange(1, returns.shape[1] + 1)
            legend[group.label] = _band(panels[1], episodes, estimate(returns), index, marker="o")
    references = {name: own for result in results[::-1] for name, own in result.get("references", {}).items()}
    for (name, values), style in zip(references.items(), cycle(STYLES)):
        line: dict[str, Any] = {"color": "grey", "linestyle": style, "linewidth": 1}
        line |= BASELINE if name == "baseline" else {}
        legend[name] = panels[0].axhline(sum(values), **line)
        if by_episode:
            panels[1].plot(np.arange(1, len(values) + 1), values, **line)

    panels[0].set(xlabel="environment steps", ylabel=f"validation {groups[0].runs[0].measure} per trial")
    panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    if by_episode:
        panels[1].set(xlabel="episode of the trial", ylabel="test return")
        panels[1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finished(figure, groups[0].problem, legend)


def costs_over_training(groups: Sequence[Group]) -> Figure | None:
    """A panel for each constraint: its validation curve, its limit, and the baseline's test figure."""
    names = [*{name: 0 for group in groups for run in group.runs for name in run.cost_curves}]
    if not names:
        return None
    columns, legend = min(2, len(names)), {}
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(9, 0.9 + 3.1 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="environment steps")
        axes.set_ylabel(label(f"{name} per validation episode"), parse_math=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        limits = {limit for group in groups if (limit := group.runs[0].limits.get(name)) is not None}
        for index, group in enumerate(groups):
            if curves := [run.cost_curves[name] for run in group.runs if len(run.cost_curves.get(name, ()))]:
                legend[group.label] = _band(axes, *mean_curve(curves), index, marker=".")
            for standing in group.standings:
                if standing.name == name and standing.baseline is not None:
                    legend["baseline"] = axes.axhline(standing.baseline, **BASELINE)
        for limit in limits:
            legend["limit"] = axes.axhline(limit, **LIMIT)
        if 0 < (least := min(limits, default=0)) < axes.get_ylim()[1] / 10:
            # Early costs dwarf such a limit.
            axes.set_yscale("symlog", linthresh=least)
            axes.set_ylim(bottom=0)
    return _finished(figure, groups[0].problem, legend)


def _finished(figure: Figure, title: str, legend: dict[str, Any]) -> Figure:
    texts = [figure.suptitle(textwrap.fill(title, TITLE_WIDTH)), *(axes.xaxis.label for axes in figure.axes)]
    if legend:
        names = [textwrap.fill(name, TITLE_WIDTH) for name in legend]
        columns = min(4, max(1, TITLE_WIDTH // (5 + max(map(len, names)))))
        texts += figure.legend(
            legend.values(), names, loc="outside lower center", ncols=columns, frameon=False
        ).texts
    for text in texts:
        # Names are the user's, and a dollar sign in one is no formula.
        text.set_parse_math(False)
    return figure


def against_parameters(groups: Sequence[Group]) -> Figure | None:
    """Each group's test return against what differs between the tasks, over the range of training."""
    known = {
        index: runs
        for index, group in enumerate(groups)
        if (runs := [run for run in group.finished if run.tasks])
    }
    runs = [run for own in known.values() for run in own]
    names = telling_names(
        [task for run in runs for task in run.tasks], np.concatenate([[], *(run.task_scores for run in runs)])
    )
    if not names:
        return None
    columns = min(2, len(names))
    rows, legend = -(-len(names) // columns), {}
    figure = Figure(figsize=(9, 0.9 + 3.1 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel=label(name), ylabel="test return per trial")
        numeric = all(is_number(task.get(name)) for run in runs for task in run.tasks)
        series = [
            (groups[index].label, own, np.concatenate([run.task_scores for run in own]), f"C{index}")
            for index, own in known.items()
        ]
        if first := next((run for run in runs if run.baseline_scores), None):
            series.append(("baseline", [first], np.array(first.baseline_scores), "black"))
        for title, own, scores, colour in series:
            values = [
                task.get(name) if numeric else str(task.get(name)).replace("$", r"\$")
                for run in own
                for task in run.tasks
            ]
            legend[title] = _trend(axes, np.array(values), np.array(scores), colour)
        for ends in {
            tuple(ends)
            for run in runs
            if run.result and (ends := run.result.get("training_range", {}).get(name))
        }:
            legend["training range"] = axes.axvspan(*ends, color="0.5", alpha=0.15, linewidth=0, zorder=0)
    return _finished(figure, groups[0].problem, legend)


def _trend(axes: Axes, values: np.ndarray, scores: np.ndarray, colour: str) -> Any:
    """Each task's mean over the seeds as a dot, and the means of neighbouring tasks as a line."""
    distinct, which = np.unique(values, return_inverse=True)
    means = np.bincount(which, scores) / np.bincount(which)
    if values.dtype.kind == "U" or len(distinct) <= TREND_POINTS:
        return axes.plot(
            distinct, means, color=colour, marker="o", linestyle="" if values.dtype.kind == "U" else "-"
        )[0]
    axes.scatter(distinct, means, s=7, color=colour, alpha=min(0.4, 60 / len(distinct)), linewidth=0)
    smooth = ([part.mean() for part in np.array_split(each, TREND_POINTS)] for each in (distinct, means))
    return axes.plot(*smooth, color=colour, marker="o", markersize=4)[0]


def reward_over_time(groups: Sequence[Group]) -> Figure | None:
    """Each group's mean reward at each step of a test trial. A trial that is over earns 0."""
    figure, legend = Figure(figsize=(9, 3.8), layout="constrained"), {}
    axes = figure.add_subplot(xlabel="steps into the trial", ylabel="mean test reward")
    for index, group in enumerate(groups):
        if curves := [run.step_rewards for run in group.finished if run.step_rewards]:
            rewards = np.array([*zip_longest(*curves, fillvalue=0.0)]).T
            legend[group.label] = _band(axes, np.arange(rewards.shape[1]), estimate(rewards), index)
    baselines = [run.baseline_rewards for group in groups for run in group.finished if run.baseline_rewards]
    if baselines:
        (legend["baseline"],) = axes.plot(baselines[0], **BASELINE)
    return _finished(figure, groups[0].problem, legend) if legend else None
