"""One task's folder of arrays, in BOReL's layouts or with a file of timeouts."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightmeta.data.formats.logs import MASKS, Known, episodes_from_ends, read_json
from lightmeta.data.formats.tables import Table, are_flags, exists, names_in
from lightmeta.envs.tasks import Task, task_numbers
from lightmeta.errors import ConfigError

REQUIRED = ("obs", "next_obs", "actions", "rewards", "terminals")
# These show that files were meant to hold steps.
STEP_NAMES = frozenset([*REQUIRED, "observations"])
# BOReL's transformed files end with another encoder's mean and log-variance, which no agent here could use.
BELIEF_COLUMNS = 10
# A reset shows as a change that is so many times the usual one, in up to so many steps.
JUMP, CHECKED_ENDS = 3, 4096


class TaskFolder:
    """Checks every number of a folder, and finds its episodes.

    Attributes:
        size: How many of the observation's columns are the observation.
        episodes: ``[episodes, 2]``, each one's first row and its length.
        terminations: The file that says which episodes terminated.
        flags_goals: Whether that file has flags in mid-episode, where they can only mean "at the goal".
        masks: The tables of ``MASKS``, if it has them.
        reward_values: The lowest three distinct rewards.
        tables: Every file that it has read.
    """

    def __init__(self, path: Path, known: Known, sizes: Sequence[int] = ()) -> None:
        """``sizes`` are the widths that an observation can have, if an env says so."""
        self.path, self.task = path, _task_of(path)
        self._source = _source(path)
        self.obs = Table(self._source / "obs.npy")
        self.tables = [self.obs]
        self.next_obs, self.actions, terminals = map(self._table, ("next_obs", "actions", "terminals"))
        # BOReL's ant data keeps the reward in two parts.
        in_parts = not self._has("rewards") and self._has("reward_goal")
        self.rewards = [*map(self._table, ["reward_goal", "reward_ctrl"] if in_parts else ["rewards"])]
        self.reward_values = np.unique(np.sum([table.numbers() for table in self.rewards], 0))[:3]
        if self.next_obs.width != self.obs.width:
            raise ConfigError(
                f"{self.next_obs.path} has {self.next_obs.width} columns, but obs.npy has {self.obs.width}."
            )
        self.terminations = self._table("terminations") if self._has("terminations") else terminals
        stops = self.terminations.flags()
        self.masks = [*map(self._table, MASKS)] if any(map(self._has, MASKS)) else []
        self.size, ends = self._ends(known, sizes, stops)
        self.episodes = episodes_from_ends(ends)
        self.flags_goals = bool((stops & ~ends)[:-1].any())
        self.longest = int(self.episodes[:, 1].max())
        self._skip_stale_starts()
        self._skip_steps_into_resets(stops)

    def _has(self, name: str) -> bool:
        return exists(self._source / f"{name}.npy")

    def _table(self, name: str) -> Table:
        table = Table(self._source / f"{name}.npy", time_major=self.obs.time_major)
        if table.leading_shape != self.obs.leading_shape:
            theirs, ours = ("×".join(map(str, each.leading_shape)) for each in (table, self.obs))
            raise ConfigError(f"{table.path} has {theirs} steps, but obs.npy has {ours}.")
        self.tables.append(table)
        return table

    def _ends(self, known: Known, sizes: Sequence[int], stops: np.ndarray) -> tuple[int, np.ndarray]:
        """The observation's size, and which rows end an episode."""
        width = self.obs.width
        timeouts = next(filter(self._has, ["timeouts", "truncations"]), None)
        places = [width - 1 - BELIEF_COLUMNS, width - 1] if self.obs.time_major else [width - 1]
        size = next((size for size in [width, *places] if size in sizes), None)
        if sizes and not size:
            raise ConfigError(
                f"{self.obs.path} has {width} columns, but the env's observations have "
                f"{' or '.join(map(str, sizes))}. One more column can flag the end of an episode."
            )
        places = [place for place in places if place > 0 and (place == size if size else not timeouts)]
        self.obs.columns([])
        for place, column in zip(places, self.next_obs.columns(places), strict=True):
            if self._flags_ends(column) and (size or self._is_no_reading(column != 0, stops, known)):
                return place, column != 0
        if self.obs.time_major:
            raise ConfigError(
                f"{self.obs.path} has three axes, but is not BOReL's (time, trials, size) with a column that "
                "flags the end of each episode. Save one row for each step: (steps, size)."
            )
        if timeouts and not places:
            return width, stops | self._table(timeouts).flags()
        if known.episode_steps and not (size and places):
            return width, _cut(stops | self._resets(stops), known.episode_steps)
        raise ConfigError(
            f"{self.next_obs.path} does not show where episodes end: its last column is not a flag "
            "on their last steps. Add such a column or a timeouts.npy, or set episode_steps or env."
        )

    def _resets(self, stops: np.ndarray) -> np.ndarray:
        """Flags the steps that did not lead to the next row's observation, if most others did."""
        jumps, start = np.zeros(self.obs.rows, bool), 0
        for seen in self.obs.chunks():
            rows = np.arange(start, start := start + len(seen)) - 1
            jumps[rows] = (seen != self.next_obs[rows]).any(1)
        jumps[-1] = False
        return jumps & (2 * (jumps & ~stops).sum() < (~stops[:-1]).sum())

    def _is_no_reading(self, flags: np.ndarray, stops: np.ndarray, known: Known) -> bool:
        """Tells end flags from an observed 0 or 1, such as the last cell of a one-hot position."""
        starts, lengths = episodes_from_ends(flags).T
        explained = lengths == lengths.max()
        # A short episode must have terminated, and terminals in mid-episode cannot mean that.
        if self.obs.time_major or not (stops & ~flags)[:-1].any():
            explained |= stops[starts + lengths - 1]
        if not (explained[:-1].all() and known.episode_steps in (None, lengths.max())):
            return False
        # Flags that only repeat the terminals are what a goal's own cell looks like.
        telling = (flags != stops).any() and (flags[-1] or flags.sum() > 1)
        return self.obs.time_major or bool(telling and not (self._resets(stops) & ~flags).any())

    def _flags_ends(self, column: np.ndarray) -> bool:
        if not (are_flags(column) and column.any()):
            return False
        return not self.obs.time_major or bool(column.reshape(-1, self.obs.leading_shape[0])[:, -1].all())

    def _skip_stale_starts(self) -> None:
        """After a reset, BOReL logs the last episode's final observation. That step is no real transition."""
        if self.size < self.obs.width:
            starts, lengths = self.episodes.T
            repeats = self.obs[starts] == self.next_obs[np.maximum(starts - 1, 0)]
            stale = repeats[:, : self.size + 1].all(1) & (starts > 0) & (lengths > 1)
            self.episodes = self.episodes + np.outer(stale, [1, -1])

    def _skip_steps_into_resets(self, stops: np.ndarray) -> None:
        """If ``next_obs`` was taken from each next row, an episode's last step seems to lead to the reset."""
        starts, lengths = self.episodes.T
        is_cut = ~stops[last := starts + lengths - 1] & (lengths > 1)
        ends = last[:-1][is_cut[:-1]][:CHECKED_ENDS]
        if not (len(ends) and (self.next_obs[ends] == self.obs[ends + 1]).all()):
            return
        # A plant that runs on across the end of an episode moves there as it does elsewhere.
        inner = np.setdiff1d(np.linspace(0, self.obs.rows - 1, CHECKED_ENDS).astype(int), last)
        jump, usual = (np.abs(self.next_obs[rows] - self.obs[rows])[:, : self.size] for rows in (ends, inner))
        if len(inner) and (jump.mean(0) > JUMP * usual.mean(0) + usual.max(0) / len(ends)).any():
            self.episodes = self.episodes - np.outer(is_cut, [0, 1])
            warnings.warn(
                "In these logs, next_obs at an episode's end is the next episode's first observation. Each "
                "such step is left out. Log where it really led, to learn from it too.",
                stacklevel=1,
            )


def archives_in(folder: Path) -> list[Path]:
    """Its ``.npz`` files that hold steps, and not just a curve of rewards."""
    return [each for each in sorted(folder.glob("[!.]*.npz")) if len(names_in(each) & STEP_NAMES) > 1]


def _source(folder: Path) -> Path:
    """What holds the arrays: the folder, or the one ``.npz`` of steps in it."""
    if (folder / "obs.npy").exists():
        return folder
    archives = archives_in(folder)
    if len(archives) > 1:
        raise ConfigError(
            f"{folder} holds both {archives[0].name} and {archives[1].name}. Join them if they are one "
            "task's steps, or give each task a folder."
        )
    return archives[0] if archives else folder


def _cut(stops: np.ndarray, limit: int) -> np.ndarray:
    """Flags on the rows where an episode terminates or has taken ``limit`` steps."""
    starts, lengths = episodes_from_ends(stops).T
    return stops | ((np.arange(len(stops)) - starts.repeat(lengths) + 1) % limit == 0)


def _task_of(folder: Path) -> Task:
    """``task.json``, or else the numbers after the last ``goal_`` in the folder's name."""
    if (path := folder / "task.json").is_file():
        if not np.isfinite(task_numbers(task := read_json(path))).all():
            raise ConfigError(f"{path} has a NaN or an infinity.")
        return task
    number = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
    found = re.search(rf"goal_({number}(?:_{number})*)$", folder.name)
    return [float(part) for part in found[1].split("_")] if found else None
