"""Families whose dynamics are tensor operations, so that a thousand envs cost about as much as one."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.families.drawing import draw_scene
from lightmeta.envs.family import Outcome, Simulator, TaskFamily
from lightmeta.envs.tasks import Task, task_numbers, task_vectors
from lightmeta.errors import ConfigError
from lightmeta.settings import checks


class BatchedFamily(TaskFamily):
    """A family in torch.

    States are ``[..., n]``, and tasks are their vectors, ``[..., task_size]``.

    Attributes:
        ends_at_limit: Whether the time limit is a termination. Unlike ``terminated``, it reads no device.
    """

    episode_steps: int
    split_sizes: Mapping[str, int | None] = {"train": None, "val": 200, "test": 1000}
    evaluation_trials: Mapping[str, int] = {"val": 200, "test": 1000}
    parallel_envs = 1024
    dynamics_vary, can_relabel, ends_at_limit = False, True, False

    def task_tensor(self, tasks: Sequence[Task], size: int, device: torch.device) -> Tensor:
        """What the other methods get as ``task``; by default each one's ``size`` numbers."""
        return task_vectors(tasks, size, device)

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        """The first state of an episode; the origin by default."""
        return task.new_zeros(len(task), 2)

    @abstractmethod
    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        """The next state."""

    def chance(self, state: Tensor, generator: torch.Generator) -> Tensor:
        """``state`` once the random part of a move is drawn, if it has one."""
        return state

    @abstractmethod
    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        """The reward ``[...]`` for arriving in ``state``."""

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        """What the agent sees of ``state [envs, n]``, flat; all of it by default."""
        return state

    def cost(self, action: Tensor, generator: torch.Generator) -> Tensor | None:
        """What ``action`` takes off the reward, if anything."""
        return None

    def dense_reward(self, state: Tensor, task: Tensor) -> Tensor | None:
        """A sparse family's shaped reward."""
        return None

    def success(self, state: Tensor, task: Tensor) -> Tensor | None:
        """Whether ``state`` solves the task, if the family defines that."""
        return None

    def terminated(self, state: Tensor, task: Tensor) -> Tensor | None:
        """Whether ``state`` ends the episode. By default only the time limit does."""
        return None

    def relabel(
        self, observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray, task: Task
    ) -> np.ndarray:
        return self.reward(torch.from_numpy(next_observation), torch.tensor([task_numbers(task)])).numpy()

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        return BatchedSimulator(self, num_envs, device)

    def draw(self, state: Tensor, task: Task) -> np.ndarray:
        """An RGB image of one env in ``state [n]``."""
        if (scene := self.scene(task)) is None:
            raise ConfigError(f"{type(self).__name__} does not render.")
        return draw_scene(scene, state.tolist())

    def rendering_env(self) -> gymnasium.Env:
        return self.single_env("rgb_array")

    def single_env(self, render_mode: str | None) -> gymnasium.Env:
        """One env of this family, for Gymnasium."""
        return SingleEnv(self, render_mode)


class BatchedSimulator(Simulator):
    seed_limit = 2**63

    def __init__(self, family: BatchedFamily, num_envs: int, device: torch.device) -> None:
        self.family, self.device, self.task_size = family, device, family.spec().task_size
        # Its own generator, so that every agent meets the same starts whatever it draws itself.
        self.generator = torch.Generator(device)

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        self.generator.manual_seed(seed)
        self.clock = np.zeros(len(tasks), dtype=int)
        self.task = self.family.task_tensor(tasks, self.task_size, self.device)
        self.state = self.family.start(self.task, self.generator)
        return self.family.observe(self.state, self.task)

    def change_tasks(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        changed = np.flatnonzero(rows).tolist()
        self.task[changed] = self.family.task_tensor(
            [tasks[row] for row in changed], self.task_size, self.device
        )

    def reset(self, rows: np.ndarray) -> Tensor:
        fresh = self.family.start(self.task, self.generator)
        if not rows.all():
            fresh = fresh.where(torch.from_numpy(rows).to(self.device)[:, None], self.state)
        self.state, self.clock[rows] = fresh, 0
        return self.family.observe(self.state, self.task)

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        family, task = self.family, self.task
        self.state = state = family.chance(family.move(self.state, action, task), self.generator)
        reward = family.reward(state, task)
        if (cost := family.cost(action, self.generator)) is not None:
            reward = reward - cost
        observation, dense_reward = family.observe(state, task), family.dense_reward(state, task)
        self.clock += 1
        at_limit = self.clock >= family.episode_steps
        terminated = at_limit if family.ends_at_limit else family.terminated(state, task)
        return Outcome(observation, reward, dense_reward, family.success(state, task), terminated)


class SingleEnv(gymnasium.Env):
    """One env of a batched family, for Gymnasium. ``reset`` keeps the task, and ``set_task`` changes it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, family: BatchedFamily, render_mode: str | None = None) -> None:
        checks.one_of(["rgb_array"], render_mode=render_mode)
        self.family, self.render_mode = family, render_mode
        self.observation_space, self.action_space = family.observation_space, family.action_space
        self.episode_steps, self.episodes_per_trial = family.episode_steps, family.episodes_per_trial
        self.all_tasks, self.dynamics_vary = family.all_tasks, family.dynamics_vary
        self._simulator = BatchedSimulator(family, 1, torch.device("cpu"))
        self.set_task(family.example_task())

    def sample_task(self, rng: np.random.Generator) -> Task:
        return self.family.sample_task(rng)

    def set_task(self, task: Task) -> None:
        self.family.check_task(task)
        self.task = task
        self._simulator.task = self.family.task_tensor([task], self._simulator.task_size, torch.device("cpu"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        state = self._simulator.start([self.task], int(self.np_random.integers(2**31)))
        return self._raw(state), {}

    def render(self) -> Any:
        return self.family.draw(self._simulator.state[0], self.task) if self.render_mode else None

    def _raw(self, observations: Tensor) -> Any:
        return gymnasium.spaces.unflatten(self.observation_space, observations[0].numpy().copy())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        # A discrete action becomes one-hot, and a continuous one is in [-1, 1] already.
        flat = np.array(gymnasium.spaces.flatten(self.action_space, action), dtype=np.float32)
        outcome = self._simulator.step(torch.from_numpy(flat)[None], np.ones(1, dtype=bool))
        info = {} if outcome.success is None else {"success": bool(outcome.success)}
        ends = bool(outcome.terminated), int(self._simulator.clock[0]) >= self.family.episode_steps
        return self._raw(outcome.observation), outcome.reward.item(), *ends, info
