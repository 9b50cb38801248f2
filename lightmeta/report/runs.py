"""Reading run folders, finished or not, and grouping their seeds."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightmeta.errors import ConfigError
from lightmeta.settings.comparing import PROBLEM_KEYS, SURROUNDING_KEYS, Settings, flatten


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
        # Not resolved: a link's own name is the one that the user chose.
        folder = Path(os.path.abspath(self.folder))  # noqa: PTH100
        return folder.parent.name if re.fullmatch(r"(seed[-_]?)?\d+(-\d+)?", folder.name) else folder.name

    @property
    def experiment(self) -> str:
        """Equal for seeds of the same settings, also where a later release has added one that is unset."""
        return repr(sorted(item for item in self.settings.items() if item[1] is not None))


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
        prefixes = tuple(f"data.{name}" for name in PROBLEM_KEYS)
        given = {key: value for key, value in self.settings.items() if value not in (None, [])}
        options += [f"{key[5:]}={value}" for key, value in given.items() if key.startswith(prefixes)]
        return ", ".join(map(str, options)) + (" (loss)" if self.runs[0].measure == "loss" else "")


def find_runs(paths: Sequence[Path], read_config: Callable[[Path], Settings]) -> tuple[list[Run], list[str]]:
    """Every run in or below ``paths``, once, and a sentence for each folder that is left out."""
    folders: dict[Path, Path] = {}
    left_out: list[str] = []
    for path in paths:
        if not (found := list(_run_folders(path, left_out))):
            cause = "holds no run folder" if path.is_dir() else "is not a folder"
            raise ConfigError(f"{path} {cause}. Name folders that `lightmeta fit` wrote, such as runs/pearl.")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    runs = [_read_run(folder, read_config(folder / "config.yaml")) for folder in folders.values()]
    # A copy or a repeat is no further evidence. The one that got furthest stands for the seed.
    seeds: dict[tuple[str, int], Run] = {}
    for run in sorted(runs, key=lambda run: (not run.result, -len(run.curve), len(run.folder.parts))):
        if (first := seeds.setdefault((run.experiment, run.seed), run)) is not run:
            left_out.append(f"{run.folder} has the settings and the seed of {first.folder}.")
    return list(seeds.values()), list(dict.fromkeys(left_out))


def _run_folders(root: Path, left_out: list[str]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        left_out.append(f"{error.filename} cannot be read: {error.strerror}.")

    seen = set()
    for name, subfolders, files in os.walk(root, onerror=unreadable, followlinks=True):
        # Links can lead in a circle. Real folders come first, so that `latest` does not rename a run.
        if (real := (folder := Path(name)).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        links = {each for each in subfolders if (folder / each).is_symlink()}
        subfolders.sort(key=lambda each: (each in links, each))
        broken = [folder / each for each in files if not (folder / each).exists() and each[0] != "."]
        left_out += [f"{link} is a link that leads nowhere." for link in broken]
        if _is_run(folder / "config.yaml"):
            yield folder
        elif (folder / "checkpoints/last.ckpt").exists() or {"metrics.csv", "result.json"} <= {*files}:
            left_out.append(f"{folder} has no config.yaml that `lightmeta fit` wrote.")


def _is_run(config: Path) -> bool:
    """Loggers and people write files of that name too."""
    text = config.read_bytes() if config.is_file() else b""
    return all(key in text for key in (b"checkpoint_seconds:", b"seed_everything:", b"default_root_dir:"))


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
            whole = [{"return": sum(result["returns_by_episode"])}]
            scores = [float(row["return"]) for row in (_rows(path) if path.exists() else whole)]
    settings = flatten(config, without=("seed_everything", *SURROUNDING_KEYS))
    # Release 0.1.0 let a smaller budget relabel a run. Only the last row can be at the budget or past it.
    budget = settings.get("total_steps")
    if isinstance(budget, int) and sum(int(row["env_steps"]) >= budget for row in rows) > 1:
        settings["total_steps"] = logged
    return Run(folder, config.get("seed_everything", 0), settings, measure, curve, result, np.array(scores))


def differing_keys(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({repr(group.settings.get(key)) for group in groups}) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Group by settings. Groups that would share a label get what tells them apart added to it."""
    by_settings: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.name, run.seed)):
        by_settings.setdefault(run.experiment, []).append(run)
    groups = [Group(members[0].name, members) for members in by_settings.values()]
    for name, count in Counter(group.label for group in groups).items():
        namesakes = [group for group in groups if group.label == name] if count > 1 else []
        keys = differing_keys(namesakes)
        for number, group in enumerate(namesakes, 1):
            details = ", ".join(f"{key.rpartition('.')[2]}={group.settings.get(key)}" for key in keys)
            group.label = f"{name} ({details if len(details) <= 60 else number})"
    return groups
