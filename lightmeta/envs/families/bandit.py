"""Families without a place: bandits, and the random MDPs of the RL² paper (Duan et al., 2016)."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightmeta.envs.batched import BatchedFamily
from lightmeta.envs.family import Controller
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.functional.choices import one_hot_argmax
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


class BernoulliBandit(BatchedFamily):
    """Each arm pays 1 with its own chance, uniform on [0, 1]. The observation is always 0.

    Args:
        episode_steps: The pulls. The last one ends the episode.
    """

    can_relabel, ends_at_limit, reward_levels = False, True, (0.0, 1.0)
    split_sizes: Mapping[str, int | None] = {"train": None, "val": 1000, "test": 10_000}

    def __init__(self, *, arms: int = 5, episode_steps: int = 10) -> None:
        checks.positive(arms=arms, episode_steps=episode_steps)
        self.arms, self.episode_steps = arms, episode_steps
        self.observation_space, self.action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(arms)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"chances": rng.random(self.arms).tolist()}

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        return task.new_zeros(len(task), 1)

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        """A state is the last pull's chance, and then its outcome."""
        return (action * task).sum(-1, keepdim=True)

    def chance(self, state: Tensor, generator: torch.Generator) -> Tensor:
        return (torch.rand(state.shape, generator=generator, device=state.device) < state).float()

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        return torch.zeros_like(state)

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return state[..., 0]

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        return {
            "oracle": lambda _, chances, step: one_hot_argmax(chances),
            "task-blind": lambda _, chances, step: one_hot_argmax(0 * chances),
        }


class TabularMDP(BatchedFamily):
    """Moves follow flat Dirichlet draws, and rewards have unit variance about means from N(1, 1).

    Episodes start in state 0. A task is the seed of its tables, as text: their 550 numbers would go into
    replay with every step.
    """

    can_relabel, dynamics_vary, episodes_per_trial = False, True, 10

    def __init__(self, *, states: int = 10, actions: int = 5, episode_steps: int = 10) -> None:
        checks.positive(states=states, actions=actions, episode_steps=episode_steps)
        self.states, self.actions, self.episode_steps = states, actions, episode_steps
        self.observation_space, self.action_space = spaces.Discrete(states), spaces.Discrete(actions)

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"seed": str(rng.integers(2**62))}

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if not str(task["seed"]).isdecimal():
            raise ConfigError(f"The task {task} must hold a whole number as text, as in {{seed: '7'}}.")

    def task_tensor(self, tasks: Sequence[Task], size: int, device: torch.device) -> Tensor:
        """``[tasks, states, actions, states + 1]``: the chance of each next state, and the mean reward."""
        tables, pairs = [], (self.states, self.actions)
        for rng in (np.random.default_rng(int(task["seed"])) for task in tasks):
            tables.append(np.dstack([rng.dirichlet(np.ones(self.states), pairs), rng.normal(1, 1, pairs)]))
        return torch.tensor(np.array(tables), dtype=torch.float32, device=device)

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        """A state is a distribution over the MDP's states, and then the last reward."""
        return torch.eye(self.states + 1, device=task.device)[0].repeat(len(task), 1)

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        return torch.einsum("es,ea,esan->en", state[:, :-1], action, task)

    def chance(self, state: Tensor, generator: torch.Generator) -> Tensor:
        uniform = torch.rand(len(state), 1, generator=generator, device=state.device)
        noise = torch.randn(len(state), 1, generator=generator, device=state.device)
        drawn = (state[:, :-2].cumsum(-1) < uniform).sum(-1, keepdim=True)
        return torch.cat([drawn == torch.arange(self.states, device=state.device), state[:, -1:] + noise], -1)

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        return state[:, :-1]

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return state[..., -1]
