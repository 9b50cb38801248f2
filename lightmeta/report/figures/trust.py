"""Return, costs and flag against each parameter."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from lightmeta.report.figures.behaviour import AGENT, panels_of
from lightmeta.report.figures.comparison import BASELINE, LIMIT
from lightmeta.report.trust import TrustMap
from lightmeta.wording import label


# Names come from users, so a $ in one is not mathematics.
@rc_context({"text.parse_math": False})
def trust_figure(trust: TrustMap) -> Figure:
    """A column for each parameter, and a row for each measure."""
    measures = {"return": "return per trial"} | {
        f"cost.{name}": f"{name} per episode" for name in trust.limits
    }
    measures |= {"out_of_range": "share of trials flagged"} if "out_of_range" in trust.rows[0] else {}
    figure, panels = panels_of(len(measures), len(trust.by_parameter), 3.3, 2.2, "Where to trust the agent")
    for column, (name, rows) in zip(panels.T, trust.by_parameter.items(), strict=True):
        values = [row["value"] for row in rows]
        for axes, key in zip(column, measures, strict=True):
            if name in trust.trained:
                axes.axvspan(*trust.trained[name], color="0.88", label="training range")
            axes.plot(
                values, [row[key] for row in rows], color=AGENT, marker="o", markersize=4, label="agent"
            )
            if theirs := [(row["value"], row[f"baseline_{key}"]) for row in rows if f"baseline_{key}" in row]:
                axes.plot(*zip(*theirs, strict=True), **BASELINE, label="baseline")
            if key == "return":
                ends = ([row[f"return_{end}"] for row in rows] for end in ("low", "high"))
                axes.fill_between(values, *ends, color=AGENT, alpha=0.2, linewidth=0)
            elif key == "out_of_range":
                axes.set_ylim(-0.05, 1.05)
            else:
                axes.axhline(trust.limits[key.removeprefix("cost.")], **LIMIT, label="limit")
        column[-1].set_xlabel(label(name))
    for axes, title in zip(panels[:, 0], measures.values(), strict=True):
        axes.set_ylabel(label(title))
    handles = {each.get_label(): each for axes in panels.flat for each in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=4, frameon=False)
    return figure
