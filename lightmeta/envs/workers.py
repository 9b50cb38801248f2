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

from lightmeta.envs.family import Task
from lightmeta.envs.group import EnvGroup, Results
from lightmeta.errors import STOP_SIGNALS, TrainingError
from lightmeta.spec import Spec

# TorchRL makes spawn the default, under which each worker would take seconds to import torch again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class _Host(gymnasium.Env):
    """One worker's share of the rows. A vector env has a process for each env, so this one holds several."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, make: Callable[[], gymnasium.Env], rows: slice, spec: Spec, parent: int) -> None:
        self.rows, self.group = rows, None
        self._make_group = partial(EnvGroup, make, rows.stop - rows.start, spec)
        if os.getpid() != parent:
            torch.set_num_threads(1)
            # A terminal or a scheduler signals every process, and the parent needs its workers to finish.
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)

    def run(self, name: str, *columns: Any) -> Any:
        """Call the group's method on this worker's part of each column. A crash is returned, not raised."""
        self.group = self.group or self._make_group()  # type: ignore[assignment]
        if name == "start":
            # Forked workers share their global streams, which an env may draw from.
            random.seed(seed := columns[1][self.rows.start])
            np.random.seed(seed)
        try:
            return getattr(self.group, name)(*(column[self.rows] for column in columns))
        except TrainingError as error:
            return error

    def close(self) -> None:
        if self.group:
            self.group.close()


class WorkerGroups:
    """Acts like one ``EnvGroup``, with the same results, and spreads the envs over ``workers`` processes."""

    def __init__(self, make: Callable[[], gymnasium.Env], count: int, spec: Spec, workers: int) -> None:
        parts = np.array_split(np.arange(count), min(workers, count))
        self.shares = [slice(int(part[0]), int(part[-1]) + 1) for part in parts]
        hosts = [partial(_Host, make, rows, spec, os.getpid()) for rows in self.shares]
        self.vector = gymnasium.vector.AsyncVectorEnv(hosts, shared_memory=False, context=START_METHOD)
        self._busy = False
        atexit.register(self.close)

    def start(self, tasks: Sequence[Task], seeds: Sequence[int]) -> np.ndarray:
        self.tasks = tasks
        return np.concatenate(self._run("start", tasks, seeds))

    def restart(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(self._run("restart", rows))

    def advance(self, actions: np.ndarray, rows: np.ndarray) -> Results:
        return Results(*map(np.concatenate, zip(*self._run("advance", actions, rows), strict=True)))

    def _run(self, name: str, *columns: Any) -> Sequence[Any]:
        self._busy = True
        try:
            parts = self.vector.call("run", name, *columns)
        except (EOFError, ConnectionError):
            sentinels = [process.sentinel for process in self.vector.processes]
            dead = sentinels.index(wait(sentinels)[0])  # type: ignore[arg-type]
            self.vector.processes[dead].join()
            raise TrainingError(
                f"The env's worker process died with status {self.vector.processes[dead].exitcode}, in one "
                f"of the tasks {list(self.tasks[self.shares[dead]])}."
            ) from None
        self._busy = False
        for part in parts:
            if isinstance(part, TrainingError):
                raise part
        return parts

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._busy or not all(process.is_alive() for process in self.vector.processes):
            # The workers ignore SIGTERM, and may never answer.
            for process in self.vector.processes:
                process.kill()
            self.vector.closed = True
        self.vector.close()
