"""Choosing the reader of a dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightmeta.data.formats import logs, minari_format
from lightmeta.data.formats.finding import find
from lightmeta.data.formats.folders import read_folders
from lightmeta.data.formats.logs import Dataset, Known
from lightmeta.errors import ConfigError
from lightmeta.spec import Spec
from lightmeta.wording import first_few


class LogSource:
    """Where logs lie, and how to read them.

    Args:
        setting: The one that gave the ``path``, for messages.

    Attributes:
        description: What ``lightmeta collect`` noted of them, if it wrote them.
    """

    def __init__(self, path: str | Path, columns: Any, reward_function: Any, setting: str = "path") -> None:
        by_id = str(path).startswith(minari_format.PREFIX)
        self.root = minari_format.path_of_id(str(path)) if by_id else Path(path).expanduser()
        self.columns, self.reward_function, self._label = columns, reward_function, f"{setting} {self.root}"
        self.description: Mapping[str, Any] = {} if columns else logs.read_description(self.root)
        if reward_function and not columns:
            raise ConfigError("reward_function is for CSV and Parquet logs. Set columns too.")

    def read_beside(self, simulator: Spec, hide: Any, *, needs_rewards: bool = True) -> Dataset:
        """As logs of the env of this spec."""
        described = Spec.from_dict(self.description["spec"]) if self.description else None
        if described and (other := simulator.difference(described)):
            raise ConfigError("The env has {1} {2}, but {0} has {3}.".format(self._label, *other))
        bounds = [-1, 1] if described and described.action_bounds else None
        known = Known(described or simulator, simulator.episode_steps, bounds, hide, bool(described))
        return self.read(known, needs_rewards=needs_rewards)

    def read(self, known: Known, *, needs_rewards: bool = True) -> Dataset:
        if not self.root.exists():
            raise ConfigError(f"{self._label} is not a folder. Name one that holds the logs.")
        if self.columns:
            # PyArrow takes a while to import.
            from lightmeta.data.formats.machine import ColumnNames, read_machine_logs

            if needs_rewards and not (ColumnNames.read(self.columns).reward or self.reward_function):
                raise ConfigError("columns names no reward. Name that column, or set reward_function.")
            return read_machine_logs(self.root, known, self.columns, self.reward_function)
        if self.description and not self.description["finished"]:
            raise ConfigError(
                f"{self._label} is an unfinished collection. Repeat its `lightmeta collect` command."
            )
        tables = "For CSV or Parquet, set columns, as in {observation: [angle, speed], action: [torque]}."
        if not self.root.is_dir():
            raise ConfigError(f"{self._label} is not a folder. {tables}")
        if not ((found := find(self.root)).tasks or found.minari):
            raise ConfigError(
                f"{self._label} holds neither folders with obs.npy and the like, nor a Minari dataset. "
                + tables
            )
        dataset = (read_folders if found.tasks else minari_format.read_minari)(
            found.tasks or found.minari, known
        )
        return dataset._replace(notes=[f"Not read: {first_few(found.unread)}."] * bool(found.unread))
