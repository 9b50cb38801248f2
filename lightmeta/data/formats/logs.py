"""What a dataset is, whatever its format."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.spec import Spec

DESCRIPTION = "dataset.json"
DATASET_FORMAT = 2
REPLAYED = "replayed"

Columns = dict[str, np.ndarray]
"""Steps as agents see them, in float32: observation, action, reward, next_observation and terminated.
Logs with masks also have those of ``MASKS``."""
MASKS = ("action_mask", "next_action_mask")


@dataclass
class Log:
    """The episodes of one task, in the order in which they were played.

    Attributes:
        name: Where it is, for messages.
        task: Its task or that task's numbers; ``None`` if the log does not say.
        episodes: ``[episodes, 2]``, each one's first row and its length.
        read: Gives the columns of some rows.
        digest: Differs if the steps do, wherever they are kept.
        replayed: Episodes that other tasks' agents played in this task.
    """

    name: str
    task: Task
    episodes: np.ndarray
    read: Callable[[np.ndarray], Columns]
    digest: str
    replayed: "Log | None" = None


class Known(NamedTuple):
    """What the settings say of a dataset. The files decide the rest."""

    spec: Spec | None = None
    episode_steps: int | None = None
    action_bounds: Any = None
    hide: Any = ()
    flat: bool = False  # Whether its rows are known to be as agents see them.


class Dataset(NamedTuple):
    """The logs, and a spec whose spaces and ``episode_steps`` fit them.

    Attributes:
        clipped: The share of the actions that lay beyond their bounds.
        notes: A sentence on each thing that was cut or left out.
    """

    logs: list[Log]
    spec: Spec
    episodes_per_trial: int | None = None
    clipped: float = 0.0
    notes: Sequence[str] = ()

    def summary(self, *more: str) -> str:
        """Its size, ``more`` about that, and what a user should know of how it was read."""
        lengths = np.concatenate([log.episodes[:, 1] for log in self.logs])
        size = f"{lengths.sum():,} logged steps of {len(self.logs):,} task(s), in {len(lengths):,} episodes"
        clipped = [f"Clipped to their bounds: {100 * self.clipped:.2g}% of the actions."] * bool(self.clipped)
        return " ".join([": ".join([size, *more]) + ".", *clipped, *self.notes])


def fingerprint(logs: list[Log]) -> str:
    """A hash of the tasks and their steps, in order."""
    parts = [(log.task, log.digest, log.replayed and log.replayed.digest) for log in logs]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None


def read_description(folder: Path) -> Mapping[str, Any]:
    """What ``lightmeta collect`` noted of ``folder``; nothing for other datasets."""
    path = folder / DESCRIPTION
    description = read_json(path) if path.is_file() else None
    if not (isinstance(description, dict) and "lightmeta_format" in description):
        return {}
    if (version := description["lightmeta_format"]) > DATASET_FORMAT:
        raise ConfigError(f"{path} has format {version}. Upgrade lightmeta to read it.")
    return description


def episodes_from_ends(ends: np.ndarray) -> np.ndarray:
    """``[episodes, 2]`` for flags ``[rows]`` on each last step. Rows after the last flag are one more."""
    stops = np.union1d(np.flatnonzero(ends) + 1, [len(ends)])
    lengths = np.diff(stops, prepend=0)
    return np.stack([stops - lengths, lengths], 1)


def require_fit(logs: list[Log], episode_steps: int | None) -> int:
    """The time limit: ``episode_steps`` if no episode is longer, and by default the longest one's length."""
    longest = max(logs, key=lambda log: log.episodes[:, 1].max())
    length = int(longest.episodes[:, 1].max())
    if episode_steps and length > episode_steps:
        raise ConfigError(
            f"{longest.name} has an episode of {length} steps, but the time limit is {episode_steps}. "
            "Check its end-of-episode flags, or set episode_steps."
        )
    return episode_steps or length
