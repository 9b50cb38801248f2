"""The estimated task against the true one, over time, and after a change."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from lightmeta.report.figures.behaviour import AGENT, panels_of
from lightmeta.report.traces import Traces
from lightmeta.wording import label

MOST_PANELS, MOST_POINTS = 4, 200


def _names(traces: Traces) -> list[str]:
    return [*traces.mean][:MOST_PANELS]


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.ma.masked_invalid(values**2).mean(0))


# Names come from users, so a $ in one is not mathematics.
@rc_context({"text.parse_math": False})
def estimate_against_truth(traces: Traces) -> Figure:
    names, summary = _names(traces), traces.estimate_summary()
    figure, (panels,) = panels_of(1, len(names), 3.6, 3.4, "The estimate after a trial, ± two deviations")
    for axes, name in zip(panels, names, strict=True):
        truth, mean, std = (traces.at_end(each[name]) for each in (traces.task, traces.mean, traces.std))
        shown = slice(None, None, -(-len(truth) // MOST_POINTS))
        axes.errorbar(truth[shown], mean[shown], 2 * std[shown], fmt=".", color=AGENT, ecolor="0.8", zorder=2)
        axes.plot(*[[truth.min(), truth.max()]] * 2, color="black", linewidth=1, linestyle="--", zorder=3)
        found = summary[name]["trial"]
        fit = "" if found["r2"] is None else f"R² {found['r2']:.2f}, "
        axes.set_title(f"{fit}{found['within_two_std']:.0%} within their bars", fontsize="medium")
        axes.set(xlabel=label(f"true {name}"), ylabel=label(f"estimated {name}"))
    return figure


@rc_context({"text.parse_math": False})
def error_over_time(traces: Traces) -> Figure:
    names, columns = _names(traces), traces.step_columns()
    figure, (panels,) = panels_of(1, len(names), 3.6, 3.2, "How fast the agent learns its task")
    for axes, name in zip(panels, names, strict=True):
        steps = columns["step"] + 1
        axes.plot(steps, columns[f"error.{name}"], color=AGENT, label="error (root mean square)")
        axes.plot(steps, columns[f"std.{name}"], color="C1", linestyle="--", label="the spread that it gives")
        axes.axhline(traces.task[name][:, 0].std(), color="grey", linestyle=":", label="the tasks' spread")
        axes.set(xlabel="steps into the trial", ylabel=label(name), ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


@rc_context({"text.parse_math": False})
def recovery(traces: Traces) -> Figure:
    """The reward and the estimate's error around the changes of task."""
    names, count = _names(traces)[: MOST_PANELS - 1], int(traces.changed.sum())
    # As far as about a third of the tasks last.
    after = max(2, int(traces.valid.sum() / (count + len(traces.valid))))
    before = max(1, after // 4)
    steps = np.arange(-before, after)
    figure, (panels,) = panels_of(1, 1 + len(names), 3.6, 3.2, f"Recovery, over {count:,} changes of task")
    rewards = np.ma.masked_invalid(traces.since_change(traces.reward, before, after))
    panels[0].plot(steps, rewards.mean(0), color=AGENT)
    panels[0].set(ylabel="mean reward")
    for axes, name in zip(panels[1:], names, strict=True):
        error, std = (
            traces.since_change(each, before, after) for each in (traces.error(name), traces.std[name])
        )
        axes.plot(steps, _rms(error), color=AGENT, label="error")
        axes.plot(steps, _rms(std), color="C1", linestyle="--", label="the spread that it gives")
        axes.set(ylabel=label(name), ylim=(0, 1.25 * axes.get_ylim()[1]))
        axes.legend(frameon=False, loc="upper right")
    for axes in panels:
        axes.axvline(0, color="grey", linewidth=1)
        axes.set(xlabel="steps since the change")
    return figure
