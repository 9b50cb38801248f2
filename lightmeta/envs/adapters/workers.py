"""Groups of envs in worker processes, for simulators that are slow."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch

from lightmeta.envs.adapters.group import EnvGroup, Reading, Results
from lightmeta.envs.adapters.processes import Processes
from lightmeta.envs.tasks import Task


class _Share:
    """One worker's share of the rows."""

    def __init__(self, make: Callable[[], gymnasium.Env], rows: slice) -> None:
        self.rows, self.group = rows, EnvGroup(make)

    def run(self, name: str, *columns: Any) -> Any:
        """Call the group's method on this worker's part of each column."""
        if name == "grow":
            count, *settings = columns
            return self.group.grow(len(range(count)[self.rows]), *settings)
        parts = [column[self.rows] for column in columns]
        if name == "start" and parts[1]:
            # Forked workers share their global streams, which an env may draw from.
            random.seed(seed := parts[1][0])
            np.random.seed(seed)
        with torch.enable_grad():
            return getattr(self.group, name)(*parts) if len(parts[0]) else None

    def close(self) -> None:
        self.group.close()


class WorkerGroups:
    """Acts like one ``EnvGroup``, with the same results, and deals the envs out to ``workers`` processes."""

    def __init__(self, make: Callable[[], gymnasium.Env], workers: int) -> None:
        self.shares = [slice(first, None, workers) for first in range(workers)]
        self.processes = Processes([partial(_Share, make, rows) for rows in self.shares])

    def grow(self, count: int, reading: Reading, examples: Sequence[Task]) -> None:
        self.tasks = examples
        self._run("grow", count, reading, examples)

    def start(self, tasks: Sequence[Task], seeds: Sequence[int]) -> Results:
        self.tasks = tasks
        return self._gathered("start", tasks, seeds)

    def change(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        self.tasks = tasks
        self._run("change", tasks, rows)

    def restart(self, rows: np.ndarray) -> Results:
        return self._gathered("restart", rows)

    def advance(self, actions: np.ndarray, rows: np.ndarray, *reported: np.ndarray) -> Results:
        return self._gathered("advance", actions, rows, *reported)

    def _gathered(self, name: str, *columns: Any) -> Results:
        parts = list(filter(None, self._run(name, *columns)))
        results = Results(*(np.empty((len(columns[0]), each.shape[1]), each.dtype) for each in parts[0]))
        for rows, part in zip(self.shares, parts, strict=False):
            for whole, share in zip(results, part, strict=True):
                whole[rows] = share
        return results

    def _run(self, name: str, *columns: Any) -> Sequence[Any]:
        self.processes.send(name, *columns)
        return self.processes.receive(
            lambda dead: f"in one of the tasks {list(self.tasks[self.shares[dead]])}"
        )

    def close(self) -> None:
        self.processes.close()
