"""A dataset with one folder of arrays for each task."""

import dataclasses
from functools import partial
from pathlib import Path

import numpy as np

from lightmeta.data.formats.actions import LoggedActions
from lightmeta.data.formats.logs import MASKS, REPLAYED, Columns, Dataset, Known, Log, read_json, require_fit
from lightmeta.data.formats.observations import observation_readers
from lightmeta.data.formats.tables import are_flags
from lightmeta.data.formats.task_folder import TaskFolder
from lightmeta.errors import ConfigError
from lightmeta.spaces import Field
from lightmeta.spec import Spec


def read_folders(paths: list[Path], known: Known) -> Dataset:
    readers = observation_readers(known.spec, str(paths[0].parent)) if known.spec and not known.flat else {}
    sizes = [known.spec.observation_size] if known.spec and known.flat else [*readers]
    own = [TaskFolder(path, known, sizes) for path in paths]
    with_others = [path for path in paths if (path / REPLAYED).is_dir()]
    replayed = {path: TaskFolder(path / REPLAYED, known, sizes) for path in with_others}
    folders = [*own, *replayed.values()]
    first = folders[0]
    for folder in folders:
        widths = [(folder.obs, folder.size, first.size)]
        for table, size, wanted in [*widths, (folder.actions, folder.actions.width, first.actions.width)]:
            if size != wanted:
                raise ConfigError(
                    f"{table.path} has {size} numbers a step, but that of {first.path} has {wanted}."
                )
    actions = LoggedActions([folder.actions for folder in folders], known.action_bounds, known.flat)
    spec = known.spec or _inferred_spec(folders, actions)
    spec = dataclasses.replace(spec, has_action_mask=_have_masks(folders, spec))
    (as_action, clipped), flattened = actions.reader(spec), readers.get(first.size, np.asarray)
    terminates = not any(folder.flags_goals for folder in folders)

    def read_rows(folder: TaskFolder, rows: np.ndarray) -> Columns:
        return {
            "observation": flattened(folder.obs[rows][:, : folder.size]),
            "action": as_action(folder.actions[rows]),
            "reward": np.sum([table[rows][:, 0] for table in folder.rewards], 0),
            "next_observation": flattened(folder.next_obs[rows][:, : folder.size]),
            "terminated": folder.terminations[rows][:, 0] if terminates else np.zeros(len(rows), np.float32),
        } | {name: table[rows] for name, table in zip(MASKS, folder.masks, strict=False)}

    def log_of(folder: TaskFolder) -> Log:
        others = log_of(replayed[folder.path]) if folder.path in replayed else None
        digest = "".join(table.digest for table in folder.tables)
        return Log(str(folder.path), folder.task, folder.episodes, partial(read_rows, folder), digest, others)

    logs = [log_of(folder) for folder in own]
    limit = known.episode_steps or max(folder.longest for folder in folders)
    require_fit([*logs, *(log.replayed for log in logs if log.replayed)], limit)
    spec = dataclasses.replace(spec, episode_steps=limit)
    return Dataset(logs, spec, _episodes_per_trial(first), clipped)


def _have_masks(folders: list[TaskFolder], spec: Spec) -> bool:
    masks = [table for folder in folders for table in folder.masks]
    if masks and (lacking := next((folder for folder in folders if not folder.masks), None)):
        raise ConfigError(f"{lacking.path} has no {MASKS[0]}.npy, but {masks[0].path.parent} has one.")
    for table in masks:
        fits = spec.actions.groups and table.width == spec.action_size
        if not (fits and all(map(are_flags, table.chunks()))):
            raise ConfigError(
                f"{table.path} must hold a 0 or a 1 for each of {spec.action_size} one-hot columns."
            )
    return bool(masks)


def _episodes_per_trial(folder: TaskFolder) -> int | None:
    if folder.obs.time_major:
        return int((folder.episodes[:, 0] < folder.obs.leading_shape[0]).sum())
    path = folder.path / "online_config.json"
    config = read_json(path) if path.is_file() else None
    count = config.get("max_rollouts_per_task") if isinstance(config, dict) else None
    return count if isinstance(count, int) and count > 0 else None


def _inferred_spec(folders: list[TaskFolder], actions: LoggedActions) -> Spec:
    shape, bounds = actions.space()
    rewards = np.unique(np.concatenate([folder.reward_values for folder in folders])).tolist()
    return Spec(
        observation_fields=(Field(shape=(folders[0].size,)),),
        action_shape=shape,
        action_bounds=bounds,
        episode_steps=1,
        reward_levels=tuple(rewards) if len(rewards) == 2 else None,
    )
