"""Groups of envs in worker processes, for simulators that are slow."""

import atexit
import os
import random
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import gymnasium
import numpy as np
import torch

from lightmeta.envs.adapters.group import EnvGroup, Reading, Results
from lightmeta.envs.tasks import Task
from lightmeta.errors import STOP_SIGNALS, LightmetaError, TrainingError

# TorchRL makes spawn the default, under which each worker would take seconds to import torch again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class _Host(gymnasium.Env):
    """One worker's share of the rows. A vector env has a process for each env, so this one holds several."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, make: Callable[[], gymnasium.Env], rows: slice, parent: int) -> None:
        self.rows, self.group = rows, EnvGroup(make)
        if os.getpid() != parent:
            torch.set_num_threads(1)
            # A terminal or a scheduler signals every process, and the parent needs its workers to finish.
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)

    def run(self, name: str, *columns: Any) -> Any:
        """Call the group's method on this worker's part of each column. A crash is returned, not raised."""
        try:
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
        except LightmetaError as error:
            return error

    def close(self) -> None:
        self.group.close()


class WorkerGroups:
    """Acts like one ``EnvGroup``, with the same results, and deals the envs out to ``workers`` processes."""

    def __init__(self, make: Callable[[], gymnasium.Env], workers: int) -> None:
        self.make, self.shares = make, [slice(first, None, workers) for first in range(workers)]
        self.vector: Any = None

    def grow(self, count: int, reading: Reading, examples: Sequence[Task]) -> None:
        if self.vector is None:
            hosts = [partial(_Host, self.make, rows, os.getpid()) for rows in self.shares]
            self.vector = gymnasium.vector.AsyncVectorEnv(hosts, shared_memory=False, context=START_METHOD)
            atexit.register(self.close)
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
        self._busy = True
        try:
            parts = self.vector.call("run", name, *columns)
        except (EOFError, ConnectionError):
            sentinels = [process.sentinel for process in self.vector.processes]
            dead = sentinels.index(wait(sentinels)[0])
            self.vector.processes[dead].join()
            raise TrainingError(
                f"The env's worker process died with status {self.vector.processes[dead].exitcode}, in one "
                f"of the tasks {list(self.tasks[self.shares[dead]])}."
            ) from None
        self._busy = False
        for part in parts:
            if isinstance(part, LightmetaError):
                raise part
        return parts

    def close(self) -> None:
        if self.vector is None:
            return
        atexit.unregister(self.close)
        if self._busy or not all(process.is_alive() for process in self.vector.processes):
            # The workers ignore SIGTERM, and may never answer.
            for process in self.vector.processes:
                process.kill()
            self.vector.closed = True
        self.vector.close()
        self.vector = None
