"""Grids with a hidden goal cell. The agent observes its (x, y), and every episode starts in one cell."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightmeta.envs.batched import BatchedFamily
from lightmeta.envs.families.point import Start
from lightmeta.envs.families.search import best_search, shortest_distances
from lightmeta.envs.family import Controller
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.settings import checks
from lightmeta.spec import Scene, Spec

ACTIONS = 5
# Among more, the best search would take minutes to give up.
MOST_GOALS = 30


class GridFamily(BatchedFamily):
    """The actions are stay, y + 1, x + 1, y - 1 and x - 1. The goal pays 1, other cells ``step_reward``."""

    shape: tuple[int, int]
    origin: tuple[int, int]
    all_tasks: Sequence[Task]
    # Starts and moves are certain, so a greedy agent needs few trials of each goal.
    evaluation_trials = {"val": 100, "test": 200}  # noqa: RUF012

    def __init__(
        self, *, episode_steps: int = 15, step_reward: float = -0.1, start: Start = "origin"
    ) -> None:
        checks.one_of(["origin", "random"], start=start)
        self.random_start = start == "random"
        checks.positive(episode_steps=episode_steps)
        if not -np.inf < step_reward < 1:
            raise ConfigError(f"step_reward must be below the goal's 1, but is {step_reward}.")
        self.episode_steps, self.step_reward = episode_steps, step_reward
        self.cells = list(itertools.product(*map(range, self.shape)))
        self.all_tasks = [{"goal": list(cell)} for cell in self.cells if self.can_be_goal(*cell)]
        self.observation_space = spaces.Box(0, np.array(self.shape, dtype=np.float32) - 1)
        self.action_space = spaces.Discrete(ACTIONS)

    def can_be_goal(self, x: int, y: int) -> bool:
        raise NotImplementedError

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"goal": list(self.all_tasks[int(rng.integers(len(self.all_tasks)))]["goal"])}

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if tuple(task["goal"]) not in self.cells:
            raise ConfigError(f"The task {task} is not a cell of the {self.shape[0]}×{self.shape[1]} grid.")

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        if self.random_start:
            # Any cell: leaving out the goal, as BOReL does, would let the start say something about the task.
            cells = torch.randint(len(self.cells), (len(task),), generator=generator, device=task.device)
            return task.new_tensor(self.cells)[cells]
        return task.new_tensor(self.origin).repeat(len(task), 1)

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        (x, y), (_, up, right, down, left) = state.unbind(-1), action.unbind(-1)
        width, height = self.shape
        return torch.stack([(x + right - left).clamp(0, width - 1), (y + up - down).clamp(0, height - 1)], -1)

    def success(self, state: Tensor, task: Tensor) -> Tensor:
        return (state == task).all(-1)

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return torch.where(self.success(state, task), 1.0, self.step_reward)

    def spec(self) -> Spec:
        levels = (self.step_reward, 1.0)
        return dataclasses.replace(super().spec(), reward_levels=levels, grid_shape=self.shape)

    def scene(self, task: Task) -> Scene:
        width, height = self.shape
        bounds = (-0.5, width - 0.5, -0.5, height - 0.5)
        return Scene(bounds=bounds, goal=tuple(task["goal"]), goal_radius=0.4)

    def _index(self, position: Tensor) -> Tensor:
        return (position[..., 0] * self.shape[1] + position[..., 1]).long().cpu()

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        positions = torch.tensor(self.cells, dtype=torch.float32).unsqueeze(1).expand(-1, ACTIONS, -1)
        successors = self._index(self.move(positions, torch.eye(ACTIONS), positions)).numpy()
        distances = shortest_distances(successors)
        # The first action of a shortest path from each cell to each cell; staying wins on arrival.
        towards = torch.from_numpy(distances[successors].argmin(1))
        start = self.cells.index(self.origin)
        goals = [self.cells.index(tuple(task["goal"])) for task in self.all_tasks]
        nearest = min(goals, key=lambda goal: distances[start, goal])

        def head_for(position: Tensor, cell: Tensor | int) -> Tensor:
            return torch.eye(ACTIONS)[towards[self._index(position), cell]].to(position.device)

        controllers: dict[str, Controller] = {"oracle": lambda at, goal, _: head_for(at, self._index(goal))}
        if self.random_start:
            return controllers
        sizes = spec.episode_steps, spec.episodes_per_trial
        if route := best_search(successors, start, goals, *sizes) if len(goals) <= MOST_GOALS else None:

            def search(position: Tensor, goal: Tensor, step: int) -> Tensor:
                # The goal counts as known only once the route has passed it, and been paid there.
                cell = self._index(goal)
                found = torch.isin(cell, torch.tensor(route[:step], dtype=torch.long))
                return head_for(position, cell.where(found, route[min(step, len(route) - 1)]))

            controllers["Bayes-optimal"] = search
        return controllers | {"task-blind": lambda position, goal, _: head_for(position, nearest)}


class GridNavi(GridFamily):
    """VariBAD's 5×5 grid. The start is (0, 0), and the goal is one of the 21 cells outside {0, 1}²."""

    shape, origin, episodes_per_trial = (5, 5), (0, 0), 4

    def can_be_goal(self, x: int, y: int) -> bool:
        return max(x, y) > 1


class DarkRoom(GridFamily):
    """The 9×9 room of Laskin et al. (2023). The start is its centre, and any cell may be the goal."""

    shape, origin, episodes_per_trial = (9, 9), (4, 4), 5

    def __init__(self, *, episode_steps: int = 20, step_reward: float = 0.0, **kwargs: Any) -> None:
        super().__init__(episode_steps=episode_steps, step_reward=step_reward, **kwargs)

    def can_be_goal(self, x: int, y: int) -> bool:
        return True


class TwoRooms(GridFamily):
    """Two 5×5 rooms side by side, with a door at y = 2. The start is (0, 2), the goal in the far room."""

    shape, origin, episodes_per_trial = (10, 5), (0, 2), 2

    def __init__(self, *, episode_steps: int = 30, **kwargs: Any) -> None:
        super().__init__(episode_steps=episode_steps, **kwargs)

    def can_be_goal(self, x: int, y: int) -> bool:
        return x >= 5

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        target = super().move(state, action, task)
        blocked = ((state[..., :1] < 5) != (target[..., :1] < 5)) & (state[..., 1:] != 2)
        return torch.where(blocked, state, target)

    def scene(self, task: Task) -> Scene:
        return super().scene(task)._replace(walls=([(4.5, -0.5), (4.5, 1.5)], [(4.5, 2.5), (4.5, 4.5)]))
