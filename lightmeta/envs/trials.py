"""A batch of trials as one TorchRL environment."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from lightmeta import internals
from lightmeta.envs.changes import Changes, Schedule
from lightmeta.envs.family import Simulator, host_numbers
from lightmeta.envs.tasks import Task, trained_vectors
from lightmeta.envs.timekeeping import Timekeeper
from lightmeta.errors import TrainingError
from lightmeta.spec import Spec

# Packed into one tensor, because TorchRL's cost for each step grows with the number of keys.
SIGNALS = ("reward", "dense_reward", "success")

# A batch of observations is held about this many times over, on its way into a method.
COPIES = 6


# That of a plain loop, in which a simulator may use autograd. Leaving inference mode turns that on.
_plain_mode = partial(torch.inference_mode, False)


class TrialEnv(EnvBase):
    """Each row plays one trial: several episodes of one task, with resets in between.

    Besides the ``observation`` to act on next, a step reports its true ``arrival`` and its ``signals``.

    Attributes:
        arrival: Where the latest step led, and ``reward`` is what it earned.
        mask: ``[rows, action_size]``, the choices that are allowed now; ``None`` without masks.
        time: Which rows are running, and the flags of each step so far.
        masks: Each step's mask, and that of its arrival.
        task: ``[rows, task_size]``, the numbers of each row's task. A change replaces the tensor.
        tasks: That tensor for each step so far, if tasks change.
        infos: Each step's ``info``, if the simulator ``reports_info``.
    """

    batch_locked = True

    def __init__(self, simulator: Simulator, spec: Spec, rows: int, device: torch.device) -> None:
        # Given a device, the Collector would cast every step to it.
        super().__init__(device=None, batch_size=(rows,))
        self.simulator, self.simulator_device, self.rows = simulator, device, rows
        self.env_spec, self.masked = spec, spec.has_action_mask
        self.observation_size, self.action_size = spec.observation_size, spec.action_size
        sizes = dict.fromkeys(["observation", "arrival"], spec.observation_size) | {"signals": len(SIGNALS)}
        columns = {name: Unbounded((rows, size), device=device) for name, size in sizes.items()}
        self.observation_spec = Composite(columns, shape=(rows,))
        self.action_spec = Unbounded((rows, spec.action_size), device=device)
        self.reward_spec = Unbounded((rows, 1), device=device)
        self._no_flag = torch.full((rows,), torch.nan, device=device)
        self._last_steps = self._last_time = math.inf

    def __setattr__(self, name: str, value: Any) -> None:
        # These change in every step, and a Module's own way is slow.
        if name in ("arrival", "reward", "mask"):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def prepare(
        self, tasks: Sequence[Task], seed: int, changes: Changes | None = None, *, refills: bool = False
    ) -> None:
        """Set the tasks of the next trials. With fewer tasks than rows, the last rows idle."""
        self._wanted, self._refills = np.arange(self.rows) < len(tasks), refills
        self.time = Timekeeper(self.simulator, self.env_spec, self._wanted, refills=refills)
        self._tasks, self._seed = [*tasks, *[tasks[-1]] * (self.rows - len(tasks))], seed
        self._schedule = changes and Schedule(changes, self.rows, seed)
        self.task = trained_vectors(self._tasks, self.env_spec, self.simulator_device)

    def allow(self, steps: float, time: float) -> None:
        """Pause after so many more ``steps`` of all rows together, or once the trials reach that ``time``."""
        self._last_steps, self._last_time = self.time.steps + steps, time

    @property
    def is_running(self) -> bool:
        return bool(self.time.running.any())

    def collection_stopped(self) -> bool:
        """Tells the Collector that every trial is over, or paused."""
        time = self.time
        return time.steps >= self._last_steps or len(time.flags) >= self._last_time or not self.is_running

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: Any) -> TensorDict:
        self.time = Timekeeper(self.simulator, self.env_spec, self._wanted, refills=self._refills)
        self.masks: list[Tensor] = []
        self.tasks: list[Tensor] = []
        self.infos: list[Mapping[str, Any]] = []
        with _plain_mode():
            observation = self.simulator.start(self._tasks, self._seed)
        self.mask = self._allowed()
        return self.observation_spec.zero().set("observation", self._own(observation, self.observation_size))

    def _step(self, tensordict: TensorDict) -> TensorDict:
        taken, following = self.step_and_maybe_reset(tensordict.copy())
        not_done = torch.zeros(self.rows, 1, dtype=torch.bool, device=self.simulator_device)
        step = {"reward": self.reward.unsqueeze(1), "done": not_done, "terminated": not_done}
        return following.update(taken.get("next")).update(step)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """What the Collector calls. TorchRL's own checks and copies every key, to look for a reset."""
        time, valid = self.time, self.time.running
        if not time.flags:
            tensordict.select("observation", "action", inplace=True)  # A reset brings more keys.
        with _plain_mode():
            outcome = self.simulator.step(tensordict.get("action").clamp(-1, 1), valid.copy())
        time.tick(outcome.terminated, outcome.truncated)
        dense_reward = outcome.reward if outcome.dense_reward is None else outcome.dense_reward
        success = self._no_flag if outcome.success is None else outcome.success
        signals = [outcome.reward, dense_reward, success]
        packed = torch.stack([each if each.ndim == 1 else each.view(-1) for each in signals], 1).float()
        self.reward = packed[:, 0]
        self.arrival = observation = self._own(outcome.observation, self.observation_size)
        if self.mask is not None:
            self.masks.append(torch.stack([self.mask, self._allowed(outcome.action_mask)]))  # type: ignore[list-item]
        if self.simulator.reports_info:
            self.infos.append({name: host_numbers(each) for name, each in (outcome.info or {}).items()})
        if self._schedule:
            self._change_tasks(self._schedule.after_step(valid))
        if time.starts.any():
            with _plain_mode():
                observation = self.simulator.reset(time.starts.copy())
            observation = self._own(observation, self.observation_size)
        if self.masked:
            self.mask = self._allowed()
        if not len(time.flags) % 64:
            self._require_memory()
        arrived = self._batch(arrival=self.arrival, signals=packed)
        return tensordict.set("next", arrived), self._batch(observation=observation)

    def _change_tasks(self, new: Mapping[int, Task]) -> None:
        self.tasks.append(self.task)
        if not new:
            return
        self._tasks, rows = [new.get(row, task) for row, task in enumerate(self._tasks)], [*new]
        self.task = self.task.clone()
        self.task[rows] = trained_vectors([*new.values()], self.env_spec, self.simulator_device)
        with _plain_mode():
            self.simulator.change_tasks(self._tasks, np.isin(np.arange(self.rows), rows))

    def _allowed(self, mask: Tensor | None = None) -> Tensor | None:
        if not self.masked:
            return None
        mask = self.simulator.action_mask() if mask is None else mask
        if mask is None:
            raise TrainingError("The family has_action_mask, but its simulator's action_mask gave None.")
        return self._own(mask, self.action_size)

    def _own(self, rows: Tensor, size: int) -> Tensor:
        """A copy, because a simulator may write to its own tensors again."""
        if not isinstance(rows, Tensor) or rows.shape != (self.rows, size):
            found = f"{type(rows).__name__} of shape {tuple(np.shape(rows))}"
            raise TrainingError(
                f"The simulator must give a flat tensor {(self.rows, size)}, but gave a {found}."
            )
        return rows.to(self.simulator_device, torch.float32, copy=True)

    def _require_memory(self) -> None:
        steps = len(self.time.flags)
        size = 4 * self.rows * steps * self.observation_size
        is_large = size > 2**28 and self.simulator_device.type == "cpu"
        if is_large and COPIES * size > psutil.virtual_memory().available:
            raise TrainingError(
                f"{self.rows:,} trials of {steps:,} steps and more do not fit in memory. Lower "
                "data.num_envs or data.episode_steps."
            )

    def _batch(self, **tensors: Tensor) -> TensorDict:
        return internals.unchecked_tensordict(tensors, self.batch_size)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed or 0
