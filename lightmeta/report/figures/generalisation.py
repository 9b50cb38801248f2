"""How the return depends on the task."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from lightmeta.envs.tasks import task_entries
from lightmeta.report.figures.behaviour import AGENT, panels_of

MOST_PANELS = 4


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def telling_names(rows: Sequence[Mapping[str, Any]], returns: np.ndarray) -> list[str]:
    """The entries that differ between ``rows``; of many, those that correlate most with the return."""
    columns: dict[str, Any] = {
        name: [row.get(name) for row in rows] for name in {n: 0 for row in rows for n in row}
    }
    columns = {name: values for name, values in columns.items() if len(set(map(str, values))) > 1}

    def relevance(name: str) -> float:
        if not all(map(is_number, columns[name])):
            return np.inf
        return abs(np.cov(columns[name], returns)[0, 1]) / np.std(columns[name])

    chosen = sorted(columns, key=relevance)[-MOST_PANELS:]
    return [name for name in columns if name in chosen]


# Names come from users, so a $ in one is not mathematics.
@rc_context({"text.parse_math": False})
def return_by_task(tasks: Sequence[Any], returns: np.ndarray, training: Sequence[Any]) -> Figure | None:
    """``returns [tasks, episodes]`` against what differs between ``tasks``, over the range of ``training``.

    If nothing does, there is no figure.
    """
    rows, trained = [task_entries(task) for task in tasks], [task_entries(task) for task in training]
    if not (names := telling_names(rows, returns[:, -1])):
        return None
    figure, (panels,) = panels_of(1, len(names), 3.6, 3.2, "Return against the test task")
    for axes, name in zip(panels, names, strict=True):
        values, known = (
            [row.get(name) for row in rows],
            [row[name] for row in trained if is_number(row.get(name))],
        )
        if not all(map(is_number, values)):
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
