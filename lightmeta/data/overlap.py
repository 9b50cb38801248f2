"""Collecting the next batch in another process, while the method learns from the last."""

import io
import pickle
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import cloudpickle
import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents import Agent
from lightmeta.data.collection import TrialCollector
from lightmeta.envs.adapters.processes import Processes
from lightmeta.envs.changes import Changes
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError, LightmetaError
from lightmeta.methods import Method
from lightmeta.spec import Spec
from lightmeta.training.randomness import draw_seed, seed_streams
from lightmeta.training.run_state import stores_of

CPU = torch.device("cpu")


class Order(NamedTuple):
    """All that decides a training batch, but the agent's own random draws.

    Attributes:
        spec: The method's.
        rows: The size of the simulator.
        replays: Whether the agent's steps may be recorded and replayed, which changes only the speed.
        greedy: Whether the agent acts without noise.
    """

    agent: Agent
    spec: Spec
    rows: int
    tasks: list[Task]
    task_ids: list[int]
    seed: int
    replays: bool = False
    greedy: bool = False

    def run(self, collector: TrialCollector, changes: Changes | None, **limits: Any) -> TensorDict:
        """Its trials, with any ``limits`` of ``TrialCollector.collect``."""
        given = self.agent, self.tasks, self.task_ids, self.seed
        return collector.collect(
            *given, deterministic=self.greedy, changes=changes, replays=self.replays, **limits
        )


class Source(Protocol):
    def collect(self, order: Order, device: torch.device) -> TensorDict: ...

    def teardown(self, stage: str) -> None: ...


class _Pickler(cloudpickle.Pickler):
    """An agent may refer to its method, whose replay must not travel with every order."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Method):
            return super().reducer_override(value)
        parts: Any = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return *parts[:2], parts[2] | dict.fromkeys([*stores_of(value), "_estimation", "_saving"])


def _packed(value: Any) -> bytes:
    """A copy that later updates cannot reach, as they would one in shared memory."""
    torch.save(value, buffer := io.BytesIO(), SimpleNamespace(Pickler=_Pickler, __name__=__name__))
    return buffer.getvalue()


def _unpacked(packed: bytes) -> Any:
    # Only ever what this run's other process has just packed.
    return torch.load(io.BytesIO(packed), CPU, weights_only=False)


def on_host(order: Order) -> Order:
    """With a copy of its agent on the CPU, whose steps would have to be recorded anew in each batch."""
    return order._replace(agent=_unpacked(_packed(order.agent)), replays=False)


def _ready(order: Order) -> tuple[list[Task], bytes]:
    try:
        return order.tasks, _packed(order)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"overlap copies the agent and its tasks to another process, but: {error}"
        ) from None


class _Worker:
    def __init__(self, make: Callable[[], Source]) -> None:
        self.source = make()

    def run(self, order: bytes, seed: int) -> bytes:
        seed_streams(seed, CPU)
        trials = self.source.collect(_unpacked(order), CPU)
        return _packed({name: column.contiguous() for name, column in trials.items()})

    def close(self) -> None:
        self.source.teardown("fit")


class BatchAhead:
    """Holds one batch, or has it collected on a CPU by the ``Source`` that ``make`` builds over there.

    Who waits for whom never changes a result, so a run repeats. A checkpoint waits, and holds the batch.
    """

    def __init__(self, make: Callable[[], Source]) -> None:
        self._process = Processes([partial(_Worker, make)])
        self._columns: dict[str, Tensor] = {}
        self._fault: LightmetaError | None = None

    def swap(self, order: Callable[[], Order], device: torch.device) -> TensorDict:
        """Take the batch that is ahead, and ``order`` the next."""
        if not (self._process.is_busy or self._columns or self._fault):
            self._send(*_ready(order()))
        # Before the wait, so that the other process is idle for no longer than it must be.
        following = _ready(order())
        columns, self._columns = self.state_dict(), {}
        if self._fault:
            raise self._fault
        self._send(*following)
        return TensorDict(columns, columns["valid"].shape).to(device)

    def _send(self, tasks: list[Task], packed: bytes) -> None:
        self._tasks = tasks
        self._process.send(packed, draw_seed())

    def state_dict(self) -> dict[str, Tensor]:
        if self._process.is_busy:
            try:
                (packed,) = self._process.receive(lambda _: f"in one of the tasks {self._tasks}")
                self._columns = _unpacked(packed)
            except LightmetaError as error:
                # It waits until the batch is wanted, so that it costs no checkpoint.
                self._fault = error
                self.close()
        return self._columns

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._process.close()
        # A run that had no overlap may have left paused trials instead.
        self._columns = state if "valid" in state else {}

    def finish(self) -> None:
        """End the process, and keep its batch for a later checkpoint."""
        try:
            self.state_dict()
        finally:
            self.close()

    def close(self) -> None:
        self._process.close()
