"""How the return depends on the task."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from lightmeta.report.figures.behaviour import AGENT, panels_of

MOST_PANELS = 4


def _entries(task: Any, name: str = "") -> dict[str, Any]:
    """Each number or word of a task, under a name such as ``goal[0]``."""
    if isinstance(task, Mapping):
        parts = [_entries(value, f"{name}.{key}" if name else str(key)) for key, value in task.items()]
    elif isinstance(task, list | tuple) or np.ndim(task):
        parts = [_entries(value, f"{name or 'task'}[{index}]") for index, value in enumerate(task)]
    else:
        return {name or "task": task}
    return {key: value for part in parts for key, value in part.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


# Names come from users, so a $ in one is not mathematics.
@rc_context({"text.parse_math": False})
def return_by_task(tasks: Sequence[Any], returns: np.ndarray, training: Sequence[Any]) -> Figure | None:
    """``returns [tasks, episodes]`` against what differs between ``tasks``, over the range of ``training``.

    Of many entries, those that correlate most with the return are shown. Without any there is no figure.
    """
    rows, trained = [_entries(task) for task in tasks], [_entries(task) for task in training]
    columns: dict[str, Any] = {name: [row.get(name) for row in rows] for row in rows for name in row}
    columns = {name: values for name, values in columns.items() if len(set(map(str, values))) > 1}
    if not columns:
        return None

    def relevance(name: str) -> float:
        if not all(map(_is_number, columns[name])):
            return np.inf
        return abs(np.cov(columns[name], returns[:, -1])[0, 1]) / np.std(columns[name])

    chosen = sorted(columns, key=relevance)[-MOST_PANELS:]
    figure, (panels,) = panels_of(1, len(chosen), 3.6, 3.2, "Return against the test task")
    for axes, name in zip(panels, [name for name in columns if name in chosen], strict=True):
        values, known = columns[name], [row[name] for row in trained if _is_number(row.get(name))]
        if not all(map(_is_number, values)):
            values = list(map(str, values))
            axes.tick_params(axis="x", labelrotation=30)
        elif known:
            axes.axvspan(min(known), max(known), color="0.88", label="training tasks")
        if returns.shape[1] > 1:
            axes.scatter(values, returns[:, 0], s=12, color="C1", alpha=0.6, label="first episode")
        axes.scatter(values, returns[:, -1], s=12, color=AGENT, alpha=0.8, label="last episode")
        axes.set(xlabel=name, ylabel="return")
        # Ticks are made on demand, and must be made within this context.
        axes.get_xticklabels()
    handles = {each.get_label(): each for axes in panels for each in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=3, frameon=False)
    return figure
