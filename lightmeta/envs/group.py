"""Several Gymnasium envs that are stepped in turn, in this process."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from lightmeta.envs.family import Task
from lightmeta.errors import ConfigError, TrainingError
from lightmeta.spec import Spec


class Results(NamedTuple):
    """One step. The columns of ``numbers`` are reward, dense reward, success, terminated and truncated."""

    observations: np.ndarray
    numbers: np.ndarray


def crash_message(error: Exception) -> str:
    """What an env raised, and where."""
    if isinstance(error, ConfigError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"


class EnvGroup:
    """Envs that each keep a task. Only the wanted rows move, and nothing resets by itself."""

    def __init__(self, make: Callable[[], gymnasium.Env], count: int, spec: Spec) -> None:
        self.spec, self.envs = spec, [make() for _ in range(count)]
        self.has_tasks = self.envs[0].has_wrapper_attr("set_task")
        self._observations = np.zeros((count, spec.observation_size), dtype=np.float32)

    def start(self, tasks: Sequence[Task], seeds: Sequence[int]) -> np.ndarray:
        """Give each env its task, and reset it with its seed. Returns the flat observations."""
        self.tasks = tasks

        def begin(row: int) -> Any:
            if self.has_tasks:
                self.envs[row].get_wrapper_attr("set_task")(tasks[row])
            observation, _ = self.envs[row].reset(seed=seeds[row])
            return observation

        return self._each(np.ones(len(tasks), dtype=bool), begin, "set_task or reset")

    def restart(self, rows: np.ndarray) -> np.ndarray:
        return self._each(rows, lambda row: self.envs[row].reset()[0], "reset")

    def advance(self, actions: np.ndarray, rows: np.ndarray) -> Results:
        """Take ``actions``, which are in the envs' own space."""
        numbers = np.zeros((len(rows), 5), dtype=np.float32)

        def step(row: int) -> Any:
            observation, reward, terminated, truncated, info = self.envs[row].step(actions[row])
            if isinstance(reward, np.ndarray):
                reward = reward.item()
            success = info.get("success", info.get("is_success", np.nan))
            numbers[row] = reward, info.get("dense_reward", reward), success, terminated, truncated
            return observation

        return Results(self._each(rows, step, "step"), numbers)

    def _each(self, rows: np.ndarray, call: Callable[[int], Any], doing: str) -> np.ndarray:
        """Every env's flat observation, after ``call`` has given a new one for each of ``rows``."""
        indices, batch = rows.nonzero()[0].tolist(), []
        try:
            for row in indices:
                batch.append(call(row))
            if batch:
                self._observations[indices] = self._flatten(batch)
        except Exception as error:
            raise TrainingError(
                f"The env crashed in {doing}, in the task {self.tasks[row]}. {crash_message(error)}"
            ) from error
        return self._observations.copy()

    def _flatten(self, batch: Any) -> np.ndarray:
        if isinstance(batch[0], Mapping):
            batch = {name: [observation[name] for observation in batch] for name in batch[0]}
        return self.spec.flatten_observations(batch)

    def close(self) -> None:
        for env in self.envs:
            env.close()
