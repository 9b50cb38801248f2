"""The figures and the table that compare groups of runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from lightmeta.report.runs import Group
from lightmeta.report.statistics import Estimate, estimate, interquartile_mean, mean_curve

STYLES = ["--", "-.", ":"]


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
    references = results[0].get("references", {}) if results else {}
    for (name, values), style in zip(references.items(), STYLES, strict=False):
        line: dict[str, Any] = {"color": "grey", "linestyle": style, "linewidth": 1}
        legend[name] = panels[0].axhline(sum(values), **line)
        if by_episode:
            panels[1].plot(np.arange(1, len(values) + 1), values, **line)

    panels[0].set(xlabel="environment steps", ylabel=f"validation {groups[0].runs[0].measure} per trial")
    panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    if by_episode:
        panels[1].set(xlabel="episode of the trial", ylabel="test return")
        panels[1].xaxis.set_major_locator(MaxNLocator(integer=True))
    texts = [figure.suptitle(groups[0].problem)]
    if legend:
        box = figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
        texts += box.texts
    for text in texts:
        # Names are the user's, and a dollar sign in one is no formula.
        text.set_parse_math(False)
    return figure


def table_row(group: Group) -> dict[str, Any]:
    """The test results of a group's finished runs. What is unknown is ``None``."""
    results = [run.result for run in group.runs if run.result]
    row: dict[str, Any] = {"name": group.label, "problem": group.problem, "runs": len(group.runs)}
    row["finished"] = len(results)
    for key in ("env_steps", "seconds"):
        row[key] = round(np.mean([result[key] for result in results])) if results else None
    scores = [run.task_scores for run in group.finished]
    if len(set(map(len, scores))) > 1:
        scores = [each.mean(keepdims=True) for each in scores]
    columns: dict[str, tuple[list, Any]] = {
        "mean": (scores, np.mean),
        "iqm": (scores, interquartile_mean),
        "last_episode": ([each[-1] for result in results if (each := result["returns_by_episode"])], np.mean),
    }
    for name, (values, statistic) in columns.items():
        found: Any = estimate(np.array(values), statistic) if values else [np.nan] * 3
        for suffix, number in zip(["", "_low", "_high"], found, strict=True):
            row[name + suffix] = None if np.isnan(number) else float(f"{number:.6g}")
    return row
