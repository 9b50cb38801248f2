"""A batch of trials as one TorchRL environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Binary, Composite, Unbounded
from torchrl.envs import EnvBase

from lightmeta.envs.family import Simulator, Task
from lightmeta.spec import Spec

# Packed into two tensors, because TorchRL's cost for each step grows with the number of keys.
SIGNALS = ("reward", "dense_reward", "success")
FLAGS = ("terminated", "truncated", "episode_start", "valid")


class TrialEnv(EnvBase):
    """Each row plays one trial: several episodes of one task, with resets in between.

    A row whose trial is over idles until all are, so that short trials are not favoured. Besides the
    ``observation`` to act on next, a step reports its true ``arrival``, its ``signals`` and its ``flags``.

    Attributes:
        starts: ``[rows]``; whether the current observation comes from a reset.
        episode: ``[rows]``; how many episodes each trial has finished.
        elapsed: The steps since the trials began.
    """

    batch_locked = True

    def __init__(self, simulator: Simulator, spec: Spec, rows: int, device: torch.device) -> None:
        super().__init__(device=device, batch_size=(rows,))
        self.simulator, self.rows = simulator, rows
        self.episode_steps, self.episodes = spec.episode_steps, spec.episodes_per_trial
        self.observation_spec = Composite(
            observation=Unbounded((rows, spec.observation_size)),
            arrival=Unbounded((rows, spec.observation_size)),
            signals=Unbounded((rows, len(SIGNALS))),
            flags=Binary(shape=(rows, len(FLAGS)), dtype=torch.bool),
            shape=(rows,),
        )
        self.action_spec = Unbounded((rows, spec.action_size))
        self.reward_spec = Unbounded((rows, 1))
        self._not_done = torch.zeros(rows, 1, dtype=torch.bool, device=device)

    def prepare(self, tasks: Sequence[Task], seed: int) -> None:
        """Set the tasks of the next trials. With fewer tasks than rows, the last rows idle."""
        self._wanted = np.arange(self.rows) < len(tasks)
        self._tasks, self._seed = [*tasks, *[tasks[-1]] * (self.rows - len(tasks))], seed

    def collection_stopped(self) -> bool:
        """Tells the Collector that every trial is over."""
        return not self._active.any()

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: Any) -> TensorDict:
        self._active, self.starts = self._wanted, self._wanted
        self.elapsed = 0
        self._clock, self.episode = np.zeros((2, self.rows), dtype=int)
        return self.observation_spec.zero().set("observation", self.simulator.start(self._tasks, self._seed))

    def _step(self, tensordict: TensorDict) -> TensorDict:
        valid, started = self._active, self.starts
        outcome = self.simulator.step(tensordict.get("action"), valid)
        self.elapsed += 1
        self._clock += 1
        terminated = outcome.terminated & valid
        truncated = (outcome.truncated | (self._clock >= self.episode_steps)) & valid
        ended = terminated | truncated
        self._clock[ended] = 0
        self.episode += ended
        self._active = valid & (self.episode < self.episodes)
        self.starts = ended & self._active
        step: dict[str, Tensor] = {
            "observation": self.simulator.reset(self.starts) if self.starts.any() else outcome.observation,
            "arrival": outcome.observation,
            "signals": torch.stack([outcome.reward, outcome.dense_reward, outcome.success], 1),
            "flags": torch.from_numpy(np.array([terminated, truncated, started, valid]).T).to(self.device),
            "reward": outcome.reward.unsqueeze(1),
            "done": self._not_done,
            "terminated": self._not_done,
        }
        return TensorDict(step, self.batch_size, device=self.device)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        # The general version checks and copies every key to look for a reset, which never comes here.
        following = self._step(tensordict)
        return tensordict.set("next", following), following.copy()

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed or 0
