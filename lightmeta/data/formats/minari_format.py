"""Minari's datasets. Their storage cannot be mapped, so they are held in memory, in float32."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightmeta.data.formats.logs import MASKS, Columns, Dataset, Known, Log, read_json, require_fit
from lightmeta.envs.adapters.fields import spec_of_spaces
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.masks import encode_mask
from lightmeta.spec import Spec

PREFIX = "minari:"


def _minari() -> Any:
    try:
        import minari
    except ImportError:
        raise ConfigError(
            'path names Minari data. Install the minari extra: pip install "minari[hdf5]"'
        ) from None
    return minari


def path_of_id(name: str) -> Path:
    """Where Minari keeps the dataset or the namespace ``minari:<name>``."""
    return Path(_minari().storage.get_dataset_path(name.removeprefix(PREFIX)))


def read_minari(folders: list[Path], known: Known) -> Dataset:
    """One log for each dataset, or for each value of ``task`` in its episodes' metadata."""
    if known.action_bounds is not None:
        raise ConfigError("action_bounds cannot be set for a Minari dataset, which holds its own.")
    logs: list[Log] = []
    spec = known.spec
    for folder in folders:
        # Without them Minari would make the env that the file names, and so run code of its choosing.
        if not {"observation_space", "action_space"} <= set(read_json(folder / "metadata.json")):
            raise ConfigError(f"{folder / 'metadata.json'} does not hold the observation and action spaces.")
        try:
            dataset = _minari().MinariDataset(folder)
            own = spec_of_spaces(dataset.observation_space, dataset.action_space, known.hide)
            if found := own.difference(spec := spec or own):
                raise ConfigError("It has {} {}, but {} is needed.".format(*found))
            logs += _logs(dataset, own.read_as(spec), str(folder.parent))
        except (ImportError, OSError, KeyError, ValueError, AssertionError) as error:
            raise ConfigError(f"{folder.parent} cannot be read. {error}") from None
    assert spec is not None
    masked = {MASKS[0] in log.read(np.zeros(1, int)) for log in logs}
    if len(masked) > 1:
        raise ConfigError(
            f"Only some of the datasets in {folders[0].parent.parent} have an action_mask in their infos."
        )
    limit = require_fit(logs, known.episode_steps)
    return Dataset(logs, dataclasses.replace(spec, episode_steps=limit, has_action_mask=masked.pop()))


def _logs(dataset: Any, spec: Spec, name: str) -> Iterator[Log]:
    by_task: dict[str, list[int]] = {}
    notes = list(dataset.storage.get_episode_metadata(dataset.episode_indices))
    if not notes:
        raise ConfigError("It has no episodes.")
    whole: Task = dataset.storage.metadata.get("task")
    for index, note in zip(dataset.episode_indices, notes, strict=True):
        key = json.dumps(note.get("task", whole), sort_keys=True, default=lambda value: value.tolist())
        by_task.setdefault(key, []).append(int(index))
    for task, indices in by_task.items():
        parts = [_columns(episode, spec) for episode in dataset.iterate_episodes(indices)]
        lengths = [len(part["reward"]) for part in parts]
        # Joined one column at a time, and observations kept once, to stay within twice the data's size.
        columns = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
        episodes = np.stack([np.cumsum(lengths) - lengths, lengths], 1)
        digest = hashlib.sha256()
        for array in (episodes, *columns.values()):
            digest.update(np.ascontiguousarray(array).data)
        read = partial(_read, columns, episodes[:, 0])
        yield Log(name, json.loads(task), episodes, read, digest.hexdigest())


def _read(columns: Columns, starts: np.ndarray, rows: np.ndarray) -> Columns:
    # Each earlier episode has one more observation than steps.
    places = rows + np.searchsorted(starts, rows, "right") - 1
    steps = {name: columns[name][rows] for name in ("action", "reward", "terminated")}
    for name in filter(columns.__contains__, ["observation", MASKS[0]]):
        steps[name], steps[f"next_{name}"] = columns[name][places], columns[name][places + 1]
    return steps


def _columns(episode: Any, spec: Spec) -> Columns:
    steps, observations = len(episode.rewards), spec.flatten_observations(episode.observations)
    if not 0 < steps == len(observations) - 1 == len(episode.actions) == len(episode.terminations):
        raise ConfigError(
            f"Episode {episode.id} has {len(observations)} observations for {len(episode.actions)} actions "
            f"and {steps} rewards. It needs one more observation: where the last action led."
        )
    columns = {
        "observation": observations,
        "action": spec.from_env_actions(episode.actions),
        "reward": np.float32(episode.rewards).reshape(steps),
        "terminated": np.float32(episode.terminations).reshape(steps),
    }
    for name, column in columns.items():
        if not np.isfinite(column).all():
            raise ConfigError(f"Episode {episode.id} has a NaN or infinite {name}.")
    if spec.actions.groups and (mask := (episode.infos or {}).get("action_mask")) is not None:
        columns[MASKS[0]] = encode_mask(spec.actions, mask, steps + 1).astype(np.float32)
    return columns
