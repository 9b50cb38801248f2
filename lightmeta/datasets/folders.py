"""A dataset with one folder of ``.npy`` files for each task."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightmeta.datasets.logs import REPLAYED, Columns, Dataset, Known, Log, read_json, require_fit
from lightmeta.datasets.task_folder import REQUIRED, TaskFolder
from lightmeta.errors import ConfigError
from lightmeta.spec import Field, Spec

Convert = Callable[[np.ndarray], np.ndarray]

# Room for rounding, at the edge of the action space.
SLACK = 1e-4


def task_folders(root: Path) -> list[Path]:
    """The folders at or below ``root`` that hold any of a task's files, sorted."""
    found = {file.parent for file in root.rglob("*.npy") if file.stem in REQUIRED}
    folders = [
        folder
        for folder in sorted(found)
        if not any(part.startswith(".") or part == REPLAYED for part in folder.relative_to(root).parts)
    ]
    # A loose array beside the tasks' folders is not a task.
    folders = [folder for folder in folders if folder != root] or folders
    if len(parents := sorted({folder.parent for folder in folders})) > 1:
        raise ConfigError(
            f"path {root} holds several datasets. Name one, such as {parents[0]} or {parents[1]}."
        )
    return folders


def read_folders(paths: list[Path], known: Known) -> Dataset:
    own = [TaskFolder(path, known) for path in paths]
    replayed = {path: TaskFolder(path / REPLAYED, known) for path in paths if (path / REPLAYED).is_dir()}
    folders = [*own, *replayed.values()]
    first = folders[0]
    for folder in folders:
        for table, size, wanted in [
            (folder.obs, folder.size, first.size),
            (folder.actions, folder.actions.width, first.actions.width),
        ]:
            if size != wanted:
                raise ConfigError(
                    f"{table.path} has {size} numbers a step, but that of {first.path} has {wanted}."
                )
    spec = known.spec or _inferred_spec(folders, known)
    convert = _action_reader(folders, spec, known.action_bounds)
    terminates = not any(folder.flags_goals for folder in folders)

    def log_of(folder: TaskFolder) -> Log:
        others = log_of(replayed[folder.path]) if folder.path in replayed else None
        return Log(
            str(folder.path),
            folder.task,
            folder.episodes,
            partial(_read, folder, convert, terminates),
            others,
        )

    logs = [log_of(folder) for folder in own]
    limit = known.episode_steps or max(folder.longest for folder in folders)
    require_fit([*logs, *(log.replayed for log in logs if log.replayed)], limit)
    return Dataset(logs, dataclasses.replace(spec, episode_steps=limit), _episodes_per_trial(first))


def _read(folder: TaskFolder, convert: Convert, terminates: bool, rows: np.ndarray) -> Columns:
    return {
        "observation": folder.obs[rows][:, : folder.size],
        "action": convert(folder.actions[rows]),
        "reward": np.sum([table[rows][:, 0] for table in folder.rewards], 0),
        "next_observation": folder.next_obs[rows][:, : folder.size],
        "terminated": folder.terminations[rows][:, 0] if terminates else np.zeros(len(rows), np.float32),
    }


def _episodes_per_trial(folder: TaskFolder) -> int | None:
    if folder.obs.time_major:
        return int((folder.episodes[:, 0] < folder.obs.leading_shape[0]).sum())
    path = folder.path / "online_config.json"
    config = read_json(path) if path.is_file() else None
    count = config.get("max_rollouts_per_task") if isinstance(config, dict) else None
    return count if isinstance(count, int) and count > 0 else None


def _inferred_spec(folders: list[TaskFolder], known: Known) -> Spec:
    lows, highs, whole, one_hot = zip(*(folder.action_facts for folder in folders), strict=True)
    width, bounds = folders[0].actions.width, None
    if known.action_bounds is None and width == 1 and all(whole) and min(lows) >= 0:
        width = int(max(highs)) + 1
    elif known.action_bounds is not None or not all(one_hot):
        low, high = _bounds(known.action_bounds or (-1, 1), width).tolist()
        bounds = tuple(low), tuple(high)
    rewards = np.unique(np.concatenate([folder.reward_values for folder in folders])).tolist()
    return Spec(
        observation_fields=(Field(shape=(folders[0].size,)),),
        action_shape=(width,),
        action_bounds=bounds,
        episode_steps=1,
        reward_levels=tuple(rewards) if len(rewards) == 2 else None,
    )


def _bounds(setting: Any, width: int) -> np.ndarray:
    """``[2, width]``."""
    try:
        low, high = bounds = np.array([np.broadcast_to(side, width) for side in setting], dtype=float)
        if np.isfinite(bounds).all() and (low < high).all():
            return bounds
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"action_bounds must be [low, high], each a number or {width} numbers, but is {setting}."
    )


def _action_reader(folders: list[TaskFolder], spec: Spec, logged_bounds: Any) -> Convert:
    """What turns the files' actions into an agent's."""
    width = folders[0].actions.width
    if width != spec.action_size and not (spec.discrete and width == 1):
        raise ConfigError(
            f"{folders[0].actions.path} has {width} columns, but the env needs {spec.action_size}."
        )
    if not spec.discrete:
        return _continuous_reader(
            folders, _bounds(logged_bounds, width) if logged_bounds else _units(folders, spec)
        )
    choices = np.arange(spec.action_start, spec.action_start + spec.action_size)
    for folder in folders:
        low, high, whole, one_hot = folder.action_facts
        if not (one_hot or (width == 1 and whole and choices[0] <= low and high <= choices[-1])):
            raise ConfigError(
                f"{folder.actions.path} must hold one-hot rows, "
                f"or whole numbers from {choices[0]} to {choices[-1]}."
            )
    return lambda actions: (actions == choices).astype(np.float32) if width == 1 else actions


def _units(folders: list[TaskFolder], spec: Spec) -> np.ndarray:
    """The bounds of the logged actions: [-1, 1] or the env's, whichever alone holds them all."""
    unit, own = _bounds((-1, 1), spec.action_size), np.array(spec.action_bounds)
    if np.array_equal(own, unit) or _outside(folders, own):
        return unit
    if _outside(folders, unit):
        return own
    raise ConfigError(
        f"{folders[0].actions.path} could hold the env's own actions, or those scaled to [-1, 1]. "
        f"Set action_bounds to {own.round(6).tolist()} or to [-1, 1]."
    )


def _scaled(bounds: np.ndarray, actions: np.ndarray) -> np.ndarray:
    low, high = bounds
    return ((actions - (high + low) / 2) / ((high - low) / 2)).astype(np.float32)


def _outside(folders: list[TaskFolder], bounds: np.ndarray) -> TaskFolder | None:
    """The first folder with an action beyond ``bounds``."""
    for folder in folders:
        if any(np.abs(_scaled(bounds, chunk)).max() > 1 + SLACK for chunk in folder.actions.chunks()):
            return folder
    return None


def _continuous_reader(folders: list[TaskFolder], bounds: np.ndarray) -> Convert:
    if folder := _outside(folders, bounds):
        raise ConfigError(
            f"{folder.actions.path} has actions from {folder.action_facts.low:g} to "
            f"{folder.action_facts.high:g}, beyond the bounds of {bounds.min():g} and {bounds.max():g}. "
            "Set action_bounds to those of the logs."
        )
    return partial(_scaled, bounds)
