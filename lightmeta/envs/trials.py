"""A batch of trials as one TorchRL environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from lightmeta.envs.family import Simulator, Task, task_vectors
from lightmeta.spec import Spec

# Packed into one tensor, because TorchRL's cost for each step grows with the number of keys.
SIGNALS = ("reward", "dense_reward", "success")
FLAGS = ("terminated", "truncated", "episode_start", "valid")


class TrialEnv(EnvBase):
    """Each row plays one trial: several episodes of one task, with resets in between.

    A row whose trial is over idles until all are, so that short trials are not favoured. Besides the
    ``observation`` to act on next, a step reports its true ``arrival`` and its ``signals``.

    Attributes:
        outcome: The latest step's.
        starts: ``[rows]``; whether the current observation comes from a reset.
        episode: ``[rows]``; how many episodes each trial has finished.
        flags: ``[rows, len(FLAGS)]`` for each step so far. They stay on the host, as a copy to a GPU in
            every step would wait for it.
    """

    batch_locked = True

    def __init__(self, simulator: Simulator, spec: Spec, rows: int, device: torch.device) -> None:
        # Given a device, the Collector would cast every step to it.
        super().__init__(device=None, batch_size=(rows,))
        self.simulator, self.simulator_device, self.rows = simulator, device, rows
        self.episode_steps, self.episodes = spec.episode_steps, spec.episodes_per_trial
        self.task_size = spec.task_size
        self.observation_spec = Composite(
            observation=Unbounded((rows, spec.observation_size), device=device),
            arrival=Unbounded((rows, spec.observation_size), device=device),
            signals=Unbounded((rows, len(SIGNALS)), device=device),
            shape=(rows,),
        )
        self.action_spec = Unbounded((rows, spec.action_size), device=device)
        self.reward_spec = Unbounded((rows, 1), device=device)

    def prepare(self, tasks: Sequence[Task], seed: int) -> None:
        """Set the tasks of the next trials. With fewer tasks than rows, the last rows idle."""
        self._wanted = np.arange(self.rows) < len(tasks)
        self._tasks, self._seed = [*tasks, *[tasks[-1]] * (self.rows - len(tasks))], seed

    def task_vectors(self) -> Tensor:
        """The numbers of each row's task, ``[rows, task_size]``."""
        return task_vectors(self._tasks, self.task_size, self.simulator_device)

    def collection_stopped(self) -> bool:
        """Tells the Collector that every trial is over."""
        return not self._active.any()

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: Any) -> TensorDict:
        self._active, self.starts = self._wanted.copy(), self._wanted.copy()
        self.flags: list[np.ndarray] = []
        self._clock, self.episode = np.zeros((2, self.rows), dtype=int)
        return self.observation_spec.zero().set("observation", self.simulator.start(self._tasks, self._seed))

    def _step(self, tensordict: TensorDict) -> TensorDict:
        taken, following = self.step_and_maybe_reset(tensordict.copy())
        not_done = torch.zeros(self.rows, 1, dtype=torch.bool, device=self.simulator_device)
        step = {"reward": self.outcome.reward.unsqueeze(1), "done": not_done, "terminated": not_done}
        return following.update(taken.get("next")).update(step)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """What the Collector calls. TorchRL's own checks and copies every key, to look for a reset."""
        if not self.flags:
            tensordict.select("observation", "action", inplace=True)  # A reset brings more keys.
        valid, started, action = self._active.copy(), self.starts.copy(), tensordict.get("action")
        self.outcome = outcome = self.simulator.step(action, valid)
        # In place, because setting an attribute of a Module is slow.
        self._clock[:] += 1
        terminated = outcome.terminated & valid
        truncated = (outcome.truncated | (self._clock >= self.episode_steps)) & valid
        ended = terminated | truncated
        self._clock[ended] = 0
        self.episode[:] += ended
        self._active[:] = valid & (self.episode < self.episodes)
        self.starts[:] = ended & self._active
        self.flags.append(np.array([terminated, truncated, started, valid]).T)
        observation = self.simulator.reset(self.starts) if self.starts.any() else outcome.observation
        signals = torch.stack([outcome.reward, outcome.dense_reward, outcome.success], 1)
        arrived = self._batch(arrival=outcome.observation, signals=signals)
        return tensordict.set("next", arrived), self._batch(observation=observation)

    def _batch(self, **tensors: Tensor) -> TensorDict:
        return TensorDict._new_unsafe(tensors, self.batch_size)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed or 0
