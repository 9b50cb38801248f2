"""The passive T-maze (Ni et al., 2023), which asks for one long memory and no long credit."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightmeta.envs.batched import BatchedFamily
from lightmeta.envs.family import Controller
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.settings import checks
from lightmeta.spec import Spec


class PassiveTMaze(BatchedFamily):
    """A cue shows once, at the start of a corridor. The last step pays 1 in the arm that it named.

    The actions are x + 1, y + 1, x - 1 and y - 1. Each earlier step behind schedule costs 1 / length. The
    agent observes whether it is at the corridor's end, and the cue or else its y. A state is (x, y, time).

    Args:
        episode_steps: The corridor's length, and one step for the turn.
    """

    can_relabel, ends_at_limit = False, True
    all_tasks: Sequence[Task] = ({"arm": -1}, {"arm": 1})
    evaluation_trials: Mapping[str, int] = {"val": 20, "test": 200}

    def __init__(self, *, episode_steps: int = 51) -> None:
        checks.positive(**{"episode_steps - 1": episode_steps - 1})
        self.episode_steps, self.length = episode_steps, episode_steps - 1
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(4)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return dict(self.all_tasks[int(rng.integers(2))])

    def check_task(self, task: Task) -> None:
        if task not in self.all_tasks:
            raise ConfigError(f"The task {task} does not fit this env, whose tasks are {self.all_tasks}.")

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        return task.new_zeros(len(task), 3)

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        (x, y, time), (right, up, left, down) = state.unbind(-1), action.unbind(-1)
        along, across = x + (right - left) * (y == 0), y + (up - down) * (x == self.length)
        return torch.stack([along.clamp(0, self.length), across.clamp(-1, 1), time + 1], -1)

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        x, y, time = state.unbind(-1)
        return torch.stack([(x == self.length).float(), y + task[:, 0] * (time == 0)], -1)

    def success(self, state: Tensor, task: Tensor) -> Tensor:
        return state[..., 1] == task[..., 0]

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        late = (state[..., 0] < state[..., 2]) / self.length
        return torch.where(state[..., 2] > self.length, self.success(state, task).float(), -late)

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def walk(observation: Tensor, arm: Tensor) -> Tensor:
            end = observation[:, :1]
            return torch.cat([1 - end, end * (arm > 0), 0 * end, end * (arm < 0)], -1)

        return {
            "oracle": lambda observation, arm, step: walk(observation, arm),
            "task-blind": lambda observation, arm, step: walk(observation, arm.abs()),
        }
