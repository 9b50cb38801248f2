"""A machine's log beside its simulation."""

from collections.abc import Mapping

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from lightmeta.report.figures.behaviour import AGENT, PLAN, panels_of
from lightmeta.wording import label

MOST_PANELS = 8


# Names come from users, so a $ in one is not mathematics.
@rc_context({"text.parse_math": False})
def log_against_simulation(title: str, signals: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """A panel for each of the ``signals``, logged and simulated, each ``[steps]``."""
    names = [*signals][:MOST_PANELS]
    figure, panels = panels_of(len(names), 1, 6, 1.4, title)
    for axes, name in zip(panels[:, 0], names, strict=True):
        logged, simulated = signals[name]
        axes.plot(logged, color=AGENT, label="logged")
        axes.plot(simulated[: len(logged)], color=PLAN, linestyle="--", label="simulated at the estimate")
        axes.set_ylabel(label(name))
    panels[-1, 0].set_xlabel("steps of the first episode")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure
