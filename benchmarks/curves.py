"""The pictures in docs/curves/, from the records."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cases import CASES, FAMILIES, FIVE, LEARNING
from records import normalised, read

CURVES = Path(__file__).resolve().parents[1] / "docs" / "curves"


def redraw(name: str) -> None:
    """The picture that shows this case, if one does."""
    if name in LEARNING:
        _save(_seeds(name), name)
    elif CASES[name].table == "methods":
        _save(_methods(), "comparison")


def _save(figure: Figure, name: str) -> None:
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(CURVES / f"{name}.png", dpi=90)


def _seeds(name: str) -> Figure:
    case, records, figure = CASES[name], read(name), Figure(figsize=(6.5, 3), layout="constrained")
    axes = figure.subplots()
    for each in records:
        axes.plot(*np.transpose(each.curve), label=f"seed {each.seed}")
    for (label, level), style in zip(records[0].references.items(), ["--", "-.", ":"], strict=False):
        axes.axhline(level, color="grey", linestyle=style, linewidth=1, label=label)
    axes.set(xlabel="environment steps", ylabel=f"validation {records[0].curve_of}")
    axes.locator_params(axis="x", nbins=6)
    title = [case.config, *(f"--{key}={value}" for key, value in case.settings.items())]
    axes.set_title(" ".join(title), fontsize="medium", wrap=True)
    return figure


def _methods() -> Figure:
    figure = Figure(figsize=(12, 2.9), layout="constrained")
    for axes, family in zip(figure.subplots(1, len(FIVE), sharey=True), FIVE, strict=True):
        names = [
            name for name, case in CASES.items() if case.table == "methods" and case.data["env"] == family
        ]
        for index, name in enumerate(names):
            for each in read(name):
                steps, values = np.transpose(each.curve)
                label = CASES[name].label.strip("`") if each.seed == 0 and family == FIVE[-1] else None
                scores = normalised(values, each.references)
                axes.plot(steps / 1e6, scores, f"C{index}", linewidth=1, label=label)
        axes.set(title=FAMILIES[family][0], xlabel="million env steps", ylim=(-0.75, 1.05))
    figure.axes[0].set_ylabel("validation score")
    return figure
