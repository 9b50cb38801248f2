"""The smallest family that needs memory."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightmeta.envs.batched import BatchedFamily
from lightmeta.envs.family import Controller, Task
from lightmeta.errors import ConfigError
from lightmeta.settings import checks
from lightmeta.spec import Spec


class HiddenArm(BatchedFamily):
    """One of two arms pays 1, and the other 0. The observation is always 0."""

    can_relabel = False
    episodes_per_trial = 2
    all_tasks: Sequence[Task] = ({"arm": 0}, {"arm": 1})
    evaluation_trials: Mapping[str, int] = {"val": 20, "test": 200}
    reward_levels = (0.0, 1.0)

    def __init__(self, *, episode_steps: int = 5) -> None:
        checks.positive(episode_steps=episode_steps)
        self.episode_steps = episode_steps
        self.observation_space, self.action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"arm": int(rng.integers(2))}

    def check_task(self, task: Task) -> None:
        if task not in self.all_tasks:
            raise ConfigError(f"The task {task} does not fit this env, whose tasks are {self.all_tasks}.")

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        return action

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        return torch.zeros_like(task)

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return (state[..., 1] == task[..., 0]).float()

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def pull(arm: Tensor) -> Tensor:
            return torch.cat([1 - arm, arm], -1)

        return {
            "oracle": lambda observation, arm, step: pull(arm),
            # One pull of either arm gives the task away.
            "Bayes-optimal": lambda observation, arm, step: pull(arm * (step > 0)),
            "task-blind": lambda observation, arm, step: pull(0 * arm),
        }
