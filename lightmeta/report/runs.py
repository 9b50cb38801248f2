"""Reading run folders, finished or not, and grouping their seeds."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightmeta.errors import ConfigError
from lightmeta.settings import SURROUNDING_KEYS, Settings, flatten


@dataclass
class Run:
    """One run folder.

    Attributes:
        settings: Flat, without the seed and whatever does not change the result.
        measure: What the curve shows: ``return``, or ``loss`` for a model that does not act.
        curve: ``[points, 2]``, environment steps and the validation measure.
        result: ``result.json``, unless the run is unfinished.
        task_scores: The test measure of each task; empty unless the run is finished.
    """

    folder: Path
    seed: int
    settings: Settings
    measure: str
    curve: np.ndarray
    result: dict[str, Any] | None
    task_scores: np.ndarray

    @property
    def name(self) -> str:
        """The folder's name, or its parent's if that is only a seed's."""
        folder = self.folder.resolve()
        return folder.parent.name if re.fullmatch(r"(seed[-_]?)?\d+(-\d+)?", folder.name) else folder.name


@dataclass
class Group:
    """Runs that differ only in their seed."""

    label: str
    runs: list[Run]

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.result]

    @property
    def problem(self) -> str:
        """Groups with the same one share axes."""
        options = [self.settings.get("data.env") or self.settings.get("data.path", "data")]
        options += [
            f"{key[5:]}={value}" for key, value in self.settings.items() if _defines_problem(key, value)
        ]
        return ", ".join(map(str, options)) + (" (loss)" if self.runs[0].measure == "loss" else "")


def _defines_problem(key: str, value: Any) -> bool:
    return value is not None and key.startswith(
        ("data.env_kwargs", "data.vary", "data.test_vary", "data.episodes_per_trial", "data.episode_steps")
    )


def find_runs(paths: Sequence[Path], read_config: Callable[[Path], Settings]) -> list[Run]:
    """Every run in or below ``paths``, once."""
    folders: dict[Path, Path] = {}
    for path in paths:
        # Loggers and other tools write files of that name too.
        found = [file.parent for file in sorted(path.rglob("config.yaml")) if _is_run(file)]
        if not found:
            cause = "holds no run folder" if path.is_dir() else "is not a folder"
            raise ConfigError(f"{path} {cause}. Name folders that `lightmeta fit` wrote, such as runs/pearl.")
        folders |= {folder.resolve(): folder for folder in found}
    return [_read_run(folder, read_config(folder / "config.yaml")) for folder in folders.values()]


def _is_run(config: Path) -> bool:
    return b"checkpoint_seconds:" in config.read_bytes()


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"{path} is not as lightmeta wrote it: {cause}.") from None


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _read_run(folder: Path, config: Settings) -> Run:
    with _reading(folder / "metrics.csv") as path:
        rows = _rows(path) if path.exists() else []
        measure = "loss" if rows and "val/loss" in rows[0] and "val/return" not in rows[0] else "return"
        logged = max((int(row["env_steps"]) for row in rows), default=0)
        points = [(row["env_steps"], value) for row in rows if (value := row.get(f"val/{measure}"))]
        curve = np.array(points, dtype=float).reshape(-1, 2)
    with _reading(folder / "result.json") as path:
        result = json.loads(path.read_bytes()) if path.exists() else None
        # A run that is being extended still has the result of its smaller budget.
        if result and result["env_steps"] < logged:
            result = None
        # A run on logs alone has nothing to compare.
        if result and not (result["returns_by_episode"] or "losses" in result):
            result = None
        scores = [result["losses"]["loss"]] if result and not result["returns_by_episode"] else []
    if result and not scores:
        with _reading(folder / "tasks.csv") as path:
            scores = (
                [float(row["return"]) for row in _rows(path)]
                if path.exists()
                else [sum(result["returns_by_episode"])]
            )
    settings = flatten(config, without=("seed_everything", *SURROUNDING_KEYS))
    return Run(folder, config.get("seed_everything", 0), settings, measure, curve, result, np.array(scores))


def differing_keys(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({repr(group.settings.get(key)) for group in groups}) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Group by settings. Groups that would share a label get what tells them apart added to it."""
    by_settings: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.name, run.seed)):
        by_settings.setdefault(repr(sorted(run.settings.items())), []).append(run)
    groups = [Group(members[0].name, members) for members in by_settings.values()]
    for name, count in Counter(group.label for group in groups).items():
        namesakes = [group for group in groups if group.label == name] if count > 1 else []
        keys = differing_keys(namesakes)
        for number, group in enumerate(namesakes, 1):
            details = ", ".join(f"{key.rpartition('.')[2]}={group.settings.get(key)}" for key in keys)
            group.label = f"{name} ({details if len(details) <= 60 else number})"
    return groups
