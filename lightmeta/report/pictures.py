"""Pictures of what an agent does and believes. They use no pyplot, so they need no screen."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from lightmeta.spec import Scene

AGENT, GOAL = "tab:blue", "tab:red"


class Trial(NamedTuple):
    """One trial's valid steps on a plane: ``position`` and ``arrival [steps, 2]``, ``episode [steps]``."""

    scene: Scene
    position: np.ndarray
    arrival: np.ndarray
    episode: np.ndarray


def panels_of(rows: int, columns: int, width: float, height: float, title: str) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(5.5, columns * width + 0.6), rows * height + 0.7), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False)


def _planes(rows: int, columns: int, scene: Scene, title: str) -> tuple[Figure, np.ndarray]:
    left, right, bottom, top = scene.bounds
    return panels_of(rows, columns, 1.9 * (right - left) / (top - bottom) + 0.15, 2.05, title)


def _draw_scene(axes: Axes, scene: Scene, wall_colour: str) -> None:
    left, right, bottom, top = scene.bounds
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", xticks=[], yticks=[])
    for wall in scene.walls:
        axes.plot(*np.transpose(wall), color=wall_colour, linewidth=1.5)
    if scene.goal is not None:
        centre = scene.goal[0], scene.goal[1]
        axes.add_patch(Circle(centre, scene.goal_radius, fill=False, color=GOAL, linewidth=1.5, zorder=4))


def _draw_path(axes: Axes, trial: Trial, steps: np.ndarray, colour: str, alpha: float = 1.0) -> None:
    if steps.any():
        points = np.concatenate([trial.position[steps][:1], trial.arrival[steps]])
        axes.plot(*points.T, color=colour, alpha=alpha, linewidth=1.2, marker=".", markersize=3)
        axes.plot(*points[0], color=colour, alpha=alpha, marker="s", markersize=5)


def return_by_episode(returns: np.ndarray, references: Mapping[str, np.ndarray]) -> Figure:
    """The mean and the middle half of ``returns [trials, episodes]``, beside the references' means."""
    figure, ((axes,),) = panels_of(1, 1, 5, 3, "Return by episode")
    episodes = np.arange(1, returns.shape[1] + 1)
    quartiles = np.quantile(returns, [0.25, 0.75], axis=0)
    axes.vlines(episodes, *quartiles, color=AGENT, alpha=0.25, linewidth=10, label="middle half of trials")
    axes.plot(episodes, returns.mean(0), color=AGENT, marker="o", label="agent")
    for number, (name, reference) in enumerate(references.items(), 1):
        axes.plot(episodes, reference.mean(0), f"C{number}_--", markersize=14, label=name)
    axes.set(xlabel="episode of the trial", ylabel="return", xticks=episodes)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def trajectories(trials: Sequence[Trial]) -> Figure:
    """One row for each trial, and one column for each episode."""
    episodes = 1 + int(trials[0].episode.max())
    figure, panels = _planes(
        len(trials), episodes, trials[0].scene, "Paths from the start ■, and the true task"
    )
    for trial, row in zip(trials, panels, strict=True):
        for episode, axes in enumerate(row):
            _draw_scene(axes, trial.scene, "black")
            _draw_path(axes, trial, trial.episode == episode, AGENT)
    for episode, axes in enumerate(panels[0], 1):
        axes.set_title(f"episode {episode}", fontsize="medium")
    return figure


def belief_maps(trials: Sequence[Trial], times: Sequence[int], maps: np.ndarray, title: str) -> Figure:
    """``maps [trials, times, y, x]`` over each scene, with the path up to that time."""
    figure, panels = _planes(len(trials), len(times), trials[0].scene, title)
    for trial, row, images in zip(trials, panels, maps, strict=True):
        for time, axes, image in zip(times, row, images, strict=True):
            # Roots lift the faint early beliefs, which are spread over many places.
            scale = PowerNorm(0.5, maps.min(), maps.max())
            shown = axes.imshow(image, origin="lower", extent=trial.scene.bounds, norm=scale)
            _draw_scene(axes, trial.scene, GOAL)
            for episode in np.unique(trial.episode[:time]):
                steps = (trial.episode == episode) & (np.arange(len(trial.episode)) < time)
                _draw_path(axes, trial, steps, "white", 1 if episode == trial.episode[time - 1] else 0.35)
    for time, axes in zip(times, panels[0], strict=True):
        axes.set_title(f"after {time} steps", fontsize="medium")
    figure.colorbar(shown, ax=panels, shrink=0.6)
    return figure


def latent_space(means: np.ndarray, tasks: np.ndarray) -> Figure:
    """Final belief ``means [trials, latent]`` on their principal axes, coloured by ``tasks [trials, n]``."""
    centred = np.pad(means - means.mean(0), ((0, 0), (0, 1)))
    points = centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, :-3:-1]
    colours = tasks.T[:3]
    figure, (row,) = panels_of(1, len(colours), 3.6, 2.9, "The belief's mean at the end of each trial")
    for number, (axes, colour) in enumerate(zip(row, colours, strict=True), 1):
        figure.colorbar(axes.scatter(*points.T, c=colour, s=14), label=f"the task's number {number}")
        axes.set(xlabel="first principal axis", ylabel="second principal axis")
    return figure
