"""What happened at each step of a test, and its summaries."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Traces:
    """Every array is ``[trials, time]``, and means nothing where ``valid`` is false.

    Attributes:
        episode: Which of its trial's episodes a step belongs to, from 0.
        changed: Whether it is the first step of a new task, in mid-trial.
        info: The numbers that the env reported, by name; NaN where it did not.
        task: The true task's numbers, by name.
        mean: The agent's estimate of each after the step, and ``std`` its spread.
        signals: Raw observations and actions, by name, if they were kept.
        out_of_range: The agent's flag after the step, if it has one.
    """

    valid: np.ndarray
    task_id: np.ndarray
    episode: np.ndarray
    reward: np.ndarray
    changed: np.ndarray
    info: dict[str, np.ndarray]
    task: dict[str, np.ndarray]
    mean: dict[str, np.ndarray]
    std: dict[str, np.ndarray]
    signals: dict[str, np.ndarray]
    out_of_range: np.ndarray | None = None

    def at_end(self, values: np.ndarray, episode: int | None = None) -> np.ndarray:
        """``[trials]``: each one's last value, or the last in that episode."""
        within = self.valid if episode is None else self.valid & (self.episode <= episode)
        return values[np.arange(len(values)), within.sum(1) - 1]

    def over_time(self, values: np.ndarray) -> np.ndarray:
        """``[time]``: the mean over the trials that last so long."""
        return np.where(self.valid, values, 0).sum(0) / self.valid.sum(0)

    def error(self, name: str) -> np.ndarray:
        return self.mean[name] - self.task[name]

    def since_change(self, values: np.ndarray, before: int, after: int) -> np.ndarray:
        """``[changes, before + after]``: the values around each change. NaN past the changes beside it."""
        trials, times = self.changed.nonzero()
        offsets, stretch = np.arange(-before, after), self.changed.cumsum(1)
        wanted = times[:, None] + offsets
        index = trials[:, None], wanted.clip(0, self.valid.shape[1] - 1)
        near = stretch[index] == stretch[trials, times][:, None] - (offsets < 0)
        return np.where(near & self.valid[index] & (index[1] == wanted), values[index], np.nan)

    def estimate_summary(self) -> dict[str, dict[str, Row]]:
        """How good each number's estimate is after the first episode, and after the trial."""

        def judged(name: str, episode: int | None) -> Row:
            error, std, truth = (
                self.at_end(each, episode) for each in (self.error(name), self.std[name], self.task[name])
            )
            return {
                "error": float(np.sqrt(np.mean(error**2))),
                "std": float(np.sqrt(np.mean(std**2))),
                "r2": float(1 - np.mean(error**2) / truth.var()) if np.ptp(truth) else None,
                "within_two_std": float(np.mean(np.abs(error) <= 2 * std)),
            }

        return {name: {"first_episode": judged(name, 0), "trial": judged(name, None)} for name in self.mean}

    def info_summary(self) -> dict[str, Row]:
        """Each reported number's mean and range over steps, its sum in an episode, and its last value."""
        following = np.pad(
            np.where(self.valid, self.episode, -1)[:, 1:], [(0, 0), (0, 1)], constant_values=-1
        )
        ends, summary = self.valid & (following != self.episode), {}
        for name, values in self.info.items():
            if (known := self.valid & np.isfinite(values)).any():
                seen, last = values[known], values[known & ends]
                summary[name] = {"mean": seen.mean(), "min": seen.min(), "max": seen.max()}
                summary[name]["sum_per_episode"] = seen.sum() / ends.sum()
                summary[name]["at_episode_end"] = last.mean() if len(last) else None
        return summary

    def step_columns(self) -> dict[str, np.ndarray]:
        """Means over the trials, ``[time]``. One that is over earns 0, so rewards sum to the return."""
        columns = {"step": np.arange(self.valid.shape[1]), "trials": self.valid.sum(0)}
        columns["reward"] = np.where(self.valid, self.reward, 0).mean(0)
        for name in self.mean:
            columns[f"error.{name}"] = np.sqrt(self.over_time(self.error(name) ** 2))
            columns[f"std.{name}"] = np.sqrt(self.over_time(self.std[name] ** 2))
        return columns

    def trace_columns(self) -> dict[str, np.ndarray]:
        """One value for each valid step, trial after trial."""
        trial, step = np.indices(self.valid.shape)
        columns = {"trial": trial, "task_id": self.task_id, "episode": self.episode + 1, "step": step}
        columns |= {"reward": self.reward, **self.signals}
        columns |= {} if self.out_of_range is None else {"out_of_range": self.out_of_range.astype(int)}
        groups = {"task": self.task, "estimate": self.mean, "std": self.std, "info": self.info}
        columns |= {
            f"{kind}.{name}": values for kind, group in groups.items() for name, values in group.items()
        }
        return {name: values[self.valid] for name, values in columns.items()}
