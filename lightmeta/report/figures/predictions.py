"""Pictures of what a model predicts, beside what really happened."""

import numpy as np
from matplotlib.figure import Figure

from lightmeta.report.figures.behaviour import AGENT, panels_of

SHOWN_DIMENSIONS = 6


def predicted_rewards(real: np.ndarray, predicted: np.ndarray, episode_start: np.ndarray) -> Figure:
    """``real [trials, time]`` rewards, NaN on padding, and their ``predicted [samples, trials, time]``."""
    figure, panels = panels_of(len(real), 1, 7, 1.4, "Rewards, as predicted from the belief before each step")
    steps = np.arange(1, real.shape[1] + 1)
    for row, (axes,) in enumerate(panels):
        samples = predicted[:, row] + 0 * real[row]
        axes.plot(steps, real[row], color="black", marker=".", linestyle="", label="real")
        axes.plot(steps, samples.mean(0), color=AGENT, label="predicted")
        axes.fill_between(steps, *np.quantile(samples, [0.1, 0.9], axis=0), color=AGENT, alpha=0.2, lw=0)
        for step in steps[episode_start[row]][1:]:
            axes.axvline(step - 0.5, color="grey", linewidth=0.5)
    panels[-1, 0].set_xlabel("step of the trial")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def return_distribution(quantiles: np.ndarray, fractions: np.ndarray, earned: np.ndarray) -> Figure:
    """``quantiles [trials, time, n]`` at ``fractions``, and the returns ``earned [trials, time]``."""
    title = "The critic's return distribution, entropy bonus included"
    figure, panels = panels_of(len(earned), 2, 4.2, 1.7, title)
    steps = np.arange(1, earned.shape[1] + 1)
    for values, shares, real, (along, first) in zip(quantiles, fractions, earned, panels, strict=True):
        levels = [0.05, 0.25, 0.5, 0.75, 0.95]
        bands = np.array([np.interp(levels, *pair) for pair in zip(shares, values, strict=True)]).T + 0 * real
        along.fill_between(steps, bands[0], bands[4], color=AGENT, alpha=0.2, lw=0, label="5% to 95%")
        along.fill_between(steps, bands[1], bands[3], color=AGENT, alpha=0.4, lw=0, label="25% to 75%")
        along.plot(steps, bands[2], color=AGENT, linewidth=1, label="median")
        along.plot(steps, real, color="black", linewidth=1, label="earned in the rest of the episode")
        first.plot(shares[0], values[0], color=AGENT, marker=".")
    panels[-1, 0].set_xlabel("step of the trial")
    panels[-1, 1].set_xlabel("quantile, at the first step")
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", frameon=False, ncols=4)
    return figure


def open_loop(real: np.ndarray, predicted: np.ndarray) -> Figure:
    """``real [trials, time, 1 + n]`` rewards and observations, whose last steps were ``predicted``."""
    columns = min(real.shape[2], 1 + SHOWN_DIMENSIONS)
    figure, panels = panels_of(len(real), columns, 2.3, 1.5, "Open-loop prediction, from the actions alone")
    steps = np.arange(real.shape[1]) - (real.shape[1] - predicted.shape[1]) + 1
    for (row, column), axes in np.ndenumerate(panels):
        axes.plot(steps, real[row, :, column], color="black", marker=".", linewidth=0.8, label="real")
        axes.plot(steps[steps > 0], predicted[row, :, column], color=AGENT, marker=".", label="predicted")
        axes.axvline(0.5, color="grey", linewidth=0.5)
    for column, axes in enumerate(panels[0]):
        axes.set_title(f"observation {column - 1}" if column else "reward", fontsize="medium")
    figure.supxlabel("steps ahead", fontsize="medium")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def open_loop_images(real: np.ndarray, predicted: np.ndarray) -> Figure:
    """Every other one of the ``real`` and the ``predicted`` images ``[time, height, width, channels]``."""
    times = range(0, len(real), 2)
    figure, panels = panels_of(2, len(times), 1.1, 1.2, "Open-loop prediction, from the actions alone")
    for name, images, row in zip(["real", "predicted"], [real, predicted], panels, strict=True):
        for time, axes in zip(times, row, strict=True):
            image = np.nan_to_num(images[time]) / 255
            axes.imshow(image[..., -3:] if image.shape[-1] % 3 == 0 else image[..., -1], vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[], xlabel=f"+{time + 1}" if images is predicted else None)
        row[0].set_ylabel(name)
    return figure
