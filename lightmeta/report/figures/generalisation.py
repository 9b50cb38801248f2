"""How the return depends on the task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from lightmeta.report.figures.behaviour import AGENT, panels_of
from lightmeta.report.parameters import is_number, telling_names
from lightmeta.settings.entries import task_entries
from lightmeta.wording import label


# Names come from users, so a $ in one is not mathematics.
@rc_context({"text.parse_math": False})
def return_by_task(
    tasks: Sequence[Any], returns: np.ndarray, training: Sequence[Any], baseline: np.ndarray | None = None
) -> Figure | None:
    """``returns [tasks, episodes]`` against what differs between ``tasks``, over the range of ``training``.

    ``baseline`` has the same shape as ``returns``. If nothing differs, there is no figure.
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
        if baseline is not None:
            axes.scatter(
                values, baseline[:, -1], s=12, color="black", marker="x", linewidth=0.8, label="baseline"
            )
        axes.set(xlabel=label(name), ylabel="return")
        # Ticks are made on demand, and must be made within this context.
        axes.get_xticklabels()
    handles = {each.get_label(): each for axes in panels for each in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=2, frameon=False)
    return figure
