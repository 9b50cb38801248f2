"""Pictures of what an agent does and believes. They use no pyplot, so they need no screen."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from lightmeta.spec import Scene

AGENT, GOAL, PLAN = "tab:blue", "tab:red", "tab:orange"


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
    title = "Paths from the start ■, and the true task"
    figure, panels = _planes(len(trials), episodes, trials[0].scene, title)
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


def plans(trials: Sequence[Trial], waypoints: np.ndarray, landmarks: np.ndarray) -> Figure:
    """Each trial's first ``waypoints [trials, horizon, 2]`` and its path, over the ``landmarks [n, 2]``."""
    figure, (row,) = _planes(1, len(trials), trials[0].scene, "The first plan (orange), and the path taken")
    for axes, trial, points in zip(row, trials, waypoints, strict=True):
        axes.plot(*landmarks.T, ".", color="lightgrey", markersize=2)
        _draw_scene(axes, trial.scene, "black")
        _draw_path(axes, trial, trial.episode == 0, AGENT)
        axes.plot(*np.vstack([trial.position[:1], points]).T, "o--", color=PLAN, linewidth=1, markersize=4)
    return figure


def state_coverage(shares: np.ndarray, coverage: float, scene: Scene) -> Figure:
    """The ``shares [y, x]`` of replay's steps. A cell that was never visited is white."""
    figure, ((axes,),) = panels_of(1, 1, 4.5, 3.6, f"Where replay's steps are: coverage {coverage:.2f}")
    shown = axes.imshow(np.ma.masked_equal(shares, 0), origin="lower", extent=scene.bounds, norm="log")
    _draw_scene(axes, scene._replace(goal=None), GOAL)
    figure.colorbar(shown, label="share of steps")
    return figure


def clusters(paths: np.ndarray, labels: np.ndarray, scene: Scene) -> Figure:
    """``paths [trials, time, 2]`` in the colours of their ``labels [trials]``."""
    figure, ((axes,),) = panels_of(1, 1, 4.5, 4.2, "Trials, coloured by their cluster")
    for path, label in zip(paths, labels, strict=True):
        axes.plot(*path.T, color=colormaps["tab20"](label % 20), linewidth=0.8)
    _draw_scene(axes, scene._replace(goal=None), "black")
    return figure


def image_grid(images: np.ndarray, title: str, rows: Sequence[str] = ()) -> Figure:
    """``images [rows, columns, height, width, channels]`` from 0 to 255. NaN leaves a panel blank."""
    figure, panels = panels_of(len(images), images.shape[1], 0.95, 0.95, title)
    for axes, image in zip(panels.flat, images.reshape(-1, *images.shape[2:]), strict=True):
        axes.set(xticks=[], yticks=[], frame_on=False)
        if not np.isnan(image).any():
            axes.imshow(image[..., :3] / 255 if image.shape[-1] >= 3 else image[..., 0], cmap="gray")
    for axes, label in zip(panels[:, 0], rows, strict=False):
        axes.set_ylabel(label, fontsize="small")
    return figure
