"""Reading run folders, finished or not, and grouping their seeds."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import yaml

from lightmeta.errors import ConfigError
from lightmeta.report.baseline import Contest
from lightmeta.report.limits import Standing, standings_of
from lightmeta.settings.comparing import PROBLEM_KEYS, SURROUNDING_KEYS, Settings, flatten
from lightmeta.settings.entries import task_entries
from lightmeta.storage.migrations import correct_budget, tested_settings
from lightmeta.storage.tables import read_rows

LIMITS, COSTS = "data.constraints.", "val/cost."


@dataclass
class Run:
    """One folder of a run or of a test.

    Attributes:
        seed: ``None`` if it is not known.
        settings: Flat, without the seed and whatever does not change the result.
        measure: What the curve shows: ``return``, or ``loss`` for a model that does not act.
        curve: ``[points, 2]``, environment steps and the validation measure.
        result: ``result.json``, unless the run is unfinished.
        task_scores: The test measure of each task; empty unless the run is finished.
        tasks: The numbers and words of each of those tasks, by name, if they are known.
        step_rewards: The mean reward at each step of a test trial, if it is known.
        baseline_scores: The baseline's ``task_scores``, and ``baseline_rewards`` its ``step_rewards``.
        cost_curves: Like ``curve``, for each constraint.
    """

    folder: Path
    seed: int | None
    settings: Settings
    measure: str
    curve: np.ndarray
    result: dict[str, Any] | None
    task_scores: np.ndarray
    tasks: list[dict[str, Any]] = field(default_factory=list)
    step_rewards: list[float] = field(default_factory=list)
    chosen_name: str | None = None
    baseline_scores: list[float] = field(default_factory=list)
    baseline_rewards: list[float] = field(default_factory=list)
    cost_curves: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def limits(self) -> dict[str, float]:
        given = {key: value for key, value in self.settings.items() if key.startswith(LIMITS)}
        return {key.removeprefix(LIMITS): value for key, value in given.items() if value is not None}

    @property
    def name(self) -> str:
        """That chosen, or else the folder's, or its parent's if that is only a seed's."""
        # Not resolved: a link's own name is the one that the user chose.
        folder = Path(os.path.abspath(self.folder))  # noqa: PTH100
        numbered = re.fullmatch(r"(seed[-_]?|version_)?\d+(-\d+)?", folder.name)
        return self.chosen_name or (folder.parent.name if numbered else folder.name)

    @property
    def origin(self) -> object:
        """Equal for the same seed, and for tests of one checkpoint, which repeat its training's record."""
        if self.seed is None and self.result and "checkpoint" in self.result:
            return repr([self.result[key] for key in ("updates", "seconds_by_phase", "returns_by_episode")])
        return self.folder if self.seed is None else self.seed

    @property
    def experiment(self) -> str:
        """Equal for seeds of the same settings, also where a later release has added one that is off."""
        given = sorted(item for item in self.settings.items() if item[1] is not None and item[1] is not False)
        return repr([self.chosen_name, given])


@dataclass
class Group:
    """Runs that differ only in their seed, perhaps with the name that the user gave their ``env``."""

    label: str
    runs: list[Run]
    env: str | None = None

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.result]

    @property
    def standings(self) -> list[Standing]:
        return standings_of([run.result for run in self.runs if run.result])

    def contest(self, *, sampled: bool) -> Contest | None:
        """Its seeds against the baseline, if all were tested beside one."""
        if not (self.finished and all(run.baseline_scores for run in self.finished)):
            return None
        first, scores = self.finished[0], np.array([run.task_scores for run in self.finished])
        return Contest.of_seeds(scores, np.array(first.baseline_scores), first.tasks, sampled=sampled)

    @property
    def problem(self) -> str:
        """Groups with the same one share axes."""
        if self.env:
            return self.env
        options = [self.settings.get("data.env") or self.settings.get("data.path", "data")]
        given = {key: value for key, value in self.settings.items() if value not in (None, [])}
        options += [
            f"{key[5:]}={value}"
            for name in PROBLEM_KEYS
            for key, value in given.items()
            if f"{key}.".startswith(f"data.{name}.")
        ]
        return ", ".join(map(str, options)) + (" (loss)" if self.runs[0].measure == "loss" else "")


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError, yaml.YAMLError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        cause = f"{error.doc!r:.40} is not JSON" if isinstance(error, json.JSONDecodeError) else cause
        raise ConfigError(f"{path} is not as lightmeta wrote it: {cause}.") from None


def read_run(folder: Path, config: Settings) -> Run:
    with reading(folder / "metrics.csv") as path:
        rows = read_rows(path, "env_steps", numbers=("val/return", "val/loss")) if path.exists() else []
        # A spreadsheet may have sorted them by another column.
        rows.sort(key=itemgetter("env_steps"))
        measure = "loss" if rows and "val/loss" in rows[0] and "val/return" not in rows[0] else "return"
        logged = max((int(row["env_steps"]) for row in rows), default=0)
        curve = _curve(rows, f"val/{measure}")
        costs = {
            key.removeprefix(COSTS): _curve(rows, key) for key in (rows or [{}])[0] if key.startswith(COSTS)
        }
    settings = flatten(config, without=("seed_everything", *SURROUNDING_KEYS))
    correct_budget(settings, [int(row["env_steps"]) for row in rows])
    seed = config.get("seed_everything", 0)
    return _with_result(
        Run(folder, seed, settings, measure, curve, None, np.zeros(0), cost_curves=costs), logged
    )


def _curve(rows: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    points = [(row["env_steps"], value) for row in rows if (value := row.get(key, "")) != ""]
    return np.array(points, dtype=float).reshape(-1, 2)


def read_test(folder: Path) -> Run:
    """What ``lightmeta test --out`` wrote."""
    with reading(folder / "result.json") as path:
        result = json.loads(path.read_bytes())
        measure = "return" if result["returns_by_episode"] else "loss"
        settings = flatten(tested_settings(result, folder), without=SURROUNDING_KEYS)
        checkpoint = PurePath(result.get("checkpoint", ""))
    run = Run(folder, None, settings, measure, np.zeros((0, 2)), None, np.zeros(0))
    # Only tests of one name are seeds of each other, and a second test of the same seed is no more evidence.
    settings |= {"test": run.name, "checkpoint": checkpoint.name}
    run.seed = int(seed[-1]) if (seed := re.findall(r"seed-(\d+)", str(checkpoint))) else None
    return _with_result(run, 0)


def _with_result(run: Run, logged: int) -> Run:
    with reading(run.folder / "result.json") as path:
        result = json.loads(path.read_bytes()) if path.exists() else None
        # One that is being extended still has the result of its smaller budget. One on logs alone has none.
        if (
            not result
            or result["env_steps"] < logged
            or not (result["returns_by_episode"] or "losses" in result)
        ):
            return run
        standings_of([result])  # So that a fault in them is named here.
        run.result, returns = result, result["returns_by_episode"]
        run.task_scores = np.array([sum(returns) if returns else result["losses"]["loss"]])
    if returns and (run.folder / "tasks.csv").exists():
        with reading(run.folder / "tasks.csv") as path:
            rows = read_rows(path, "return", numbers=["task_id", "baseline_return"])
            rows.sort(key=lambda row: row.get("task_id", 0))
            if not rows:
                raise ConfigError(f"{path} has no rows. Restore it, or delete it.")
            run.task_scores = np.array([row["return"] for row in rows])
            run.baseline_scores = _whole_column(rows, "baseline_return")
            run.tasks = [task_entries(json.loads(row["task"])) for row in rows if "task" in row]
    if returns and (run.folder / "steps.csv").exists():
        with reading(run.folder / "steps.csv") as path:
            rows = read_rows(path, "reward", numbers=["baseline_reward"])
            run.step_rewards = [row["reward"] for row in rows]
            run.baseline_rewards = _whole_column(rows, "baseline_reward")
    return run


def _whole_column(rows: Sequence[dict[str, Any]], name: str) -> list[float]:
    values = [row.get(name, "") for row in rows]
    return [] if "" in values else values


def differing_keys(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({repr(group.settings.get(key)) for group in groups}) > 1]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Group by settings. Groups that would share a label get what tells them apart added to it."""
    by_settings: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.name, run.seed or 0)):
        by_settings.setdefault(run.experiment, []).append(run)
    groups = [Group(members[0].name, members) for members in by_settings.values()]
    for name, count in Counter(group.label for group in groups).items():
        namesakes = [group for group in groups if group.label == name] if count > 1 else []
        keys = differing_keys(namesakes)
        for number, group in enumerate(namesakes, 1):
            details = ", ".join(f"{key.rpartition('.')[2]}={group.settings.get(key)}" for key in keys)
            group.label = f"{name} ({details if len(details) <= 60 else number})"
    return groups
