"""Objects that live in worker processes, on Gymnasium's machinery."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import gymnasium
import psutil
import torch

from lightmeta.errors import STOP_SIGNALS, LightmetaError, TrainingError

# TorchRL makes spawn the default, under which each worker would take seconds to import torch again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def is_orphan() -> bool:
    """Whether the process that started this one has died."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    return os.getppid() != parent.pid or not parent.is_alive()


def _end_with_parent() -> None:
    """A worker would otherwise step its env, which may be hardware, to the end of its batch."""
    while not is_orphan():
        time.sleep(0.5)
    psutil.Process().kill()


class _Host(gymnasium.Env):
    """A vector env has a process for each env, so this one stands in for what ``make`` gives."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, make: Callable[[], Any], parent: int) -> None:
        self.make = make
        self.worker: Any = None
        if os.getpid() != parent:
            torch.set_num_threads(1)
            # The parent's garbage may hold a GPU's memory, which a forked process must not release.
            gc.freeze()
            # A terminal or a scheduler signals every process, and the parent needs its workers to finish.
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            threading.Thread(target=_end_with_parent, daemon=True).start()

    def run(self, *arguments: Any) -> Any:
        """An error of ours is returned, not raised, which would print its traceback."""
        try:
            self.worker = self.worker or self.make()
            return self.worker.run(*arguments)
        except LightmetaError as error:
            return error

    def close(self) -> None:
        if self.worker:
            self.worker.close()


class Processes:
    """One for each of ``makers``, whose product has ``run`` and ``close``. They start at the first ``send``.

    Attributes:
        is_busy: Whether their answers are still to be received.
    """

    def __init__(self, makers: Sequence[Callable[[], Any]]) -> None:
        self.makers, self.is_busy = makers, False
        self.vector: Any = None

    def send(self, *arguments: Any) -> None:
        """Have each worker begin to ``run(*arguments)``."""
        if self.vector is None:
            hosts = [partial(_Host, make, os.getpid()) for make in self.makers]
            # A daemon could have no workers of its own.
            self.vector = gymnasium.vector.AsyncVectorEnv(
                hosts, shared_memory=False, context=START_METHOD, daemon=False
            )
            atexit.register(self.close)
        self.is_busy = True
        # A dead worker is for receive to report.
        with suppress(ConnectionError):
            self.vector.call_async("run", *arguments)

    def receive(self, doing: Callable[[int], str]) -> Sequence[Any]:
        """Wait for each one's result. ``doing`` says what a worker was busy with, should it die."""
        try:
            results = self.vector.call_wait()
        except (EOFError, ConnectionError, gymnasium.error.NoAsyncCallError):
            sentinels = [process.sentinel for process in self.vector.processes]
            dead = self.vector.processes[index := sentinels.index(wait(sentinels)[0])]
            dead.join()
            raise TrainingError(
                f"The env's worker process died with status {dead.exitcode}, {doing(index)}."
            ) from None
        self.is_busy = False
        for result in results:
            if isinstance(result, LightmetaError):
                raise result
        return results

    def close(self) -> None:
        if self.vector is None:
            return
        atexit.unregister(self.close)
        if self.is_busy or not all(process.is_alive() for process in self.vector.processes):
            # The workers ignore SIGTERM, and may never answer.
            for process in self.vector.processes:
                process.kill()
            self.vector.closed = True
        self.vector.close()
        self.vector, self.is_busy = None, False
