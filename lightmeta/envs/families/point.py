"""Point robots: they observe their position, and an action in [-1, 1]² moves them by a tenth of it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightmeta.envs.batched import BatchedFamily
from lightmeta.envs.family import Controller
from lightmeta.envs.tasks import Task
from lightmeta.settings import checks
from lightmeta.spec import Scene, Spec

STEP = 0.1
Start = Literal["origin", "random"]


def head_for(position: Tensor, target: Tensor) -> Tensor:
    """The action that brings each coordinate as close to ``target`` as one step can."""
    return ((target - position) / STEP).clamp(-1, 1)


def distance(position: Tensor, target: Tensor) -> Tensor:
    return torch.linalg.vector_norm(position - target, dim=-1)


def _references(guess: float) -> dict[str, Controller]:
    """One heads for the goal, and the other for (``guess``, ``guess``)."""
    return {
        "oracle": lambda position, goal, _: head_for(position, goal),
        "task-blind": lambda position, goal, _: head_for(position, torch.full_like(goal, guess)),
    }


class PointFamily(BatchedFamily):
    """What the point robots share."""

    def __init__(self, *, episode_steps: int = 20) -> None:
        checks.positive(episode_steps=episode_steps)
        self.episode_steps = episode_steps
        reach = 2 + 2 * STEP * episode_steps
        self.observation_space = spaces.Box(-reach, reach, (2,))
        self.action_space = spaces.Box(-1, 1, (2,))

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        return state.add(action.clamp(-1, 1), alpha=STEP)

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        """1 on success and 0 elsewhere, by default."""
        success = self.success(state, task)
        assert success is not None
        return success.float()


class PointRobot(PointFamily):
    """Starts and goals are uniform on [-1, 1]², and the reward is minus the distance to the goal."""

    episodes_per_trial = 3

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"goal": rng.uniform(-1, 1, 2).tolist()}

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        return torch.empty_like(task).uniform_(-1, 1, generator=generator)

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return -distance(state, task)

    def scene(self, task: Task) -> Scene:
        return Scene(bounds=(-1.3, 1.3, -1.3, 1.3), goal=tuple(task["goal"]), goal_radius=0.06)

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        return _references(0.0)


class GoalSequence(PointFamily):
    """The point robot's goal moves twice in each episode, at times that the robot is not told.

    A task is three goals, uniform on [-1, 1]², and the two steps after which the next takes over. The state
    is the position and the steps so far, of which only the position is seen.
    """

    episodes_per_trial, can_relabel = 2, False

    def __init__(self, *, episode_steps: int = 60) -> None:
        super().__init__(episode_steps=episode_steps)

    def sample_task(self, rng: np.random.Generator) -> Task:
        switches = self.episode_steps * (np.array([1, 2]) / 3 + rng.uniform(-0.1, 0.1, 2))
        return {"goals": rng.uniform(-1, 1, (3, 2)).tolist(), "switches": switches.round().tolist()}

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        return task.new_zeros(len(task), 3)

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        return state[..., :2]

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        return torch.cat([super().move(state[..., :2], action, task), state[..., 2:] + 1], -1)

    def goal(self, task: Tensor, step: Tensor | int) -> Tensor:
        """The goal that pays an episode's ``step [..., 1]``, counted from 1."""
        first, second, third, switches = task.split(2, -1)
        return first.where(step <= switches[..., :1], second.where(step <= switches[..., 1:], third))

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return -distance(state[..., :2], self.goal(task, state[..., 2:]))

    def scene(self, task: Task) -> Scene:
        return Scene(bounds=(-1.3, 1.3, -1.3, 1.3), goal=tuple(task["goals"][-1]), goal_radius=0.06)

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def follow(position: Tensor, task: Tensor, step: int) -> Tensor:
            return head_for(position, self.goal(task, step % self.episode_steps + 1))

        return {"oracle": follow, "task-blind": lambda position, task, _: head_for(position, 0 * position)}


class HalfCircleFamily(PointFamily):
    """Goals lie on the upper half of the unit circle, and only steps within ``goal_radius`` are paid."""

    has_dense_reward = True

    def __init__(self, *, episode_steps: int = 20, goal_radius: float = 0.2) -> None:
        super().__init__(episode_steps=episode_steps)
        checks.positive(goal_radius=goal_radius)
        self.goal_radius = goal_radius

    def sample_task(self, rng: np.random.Generator) -> Task:
        angle = rng.uniform(0, math.pi)
        return {"goal": [math.cos(angle), math.sin(angle)]}

    def success(self, state: Tensor, task: Tensor) -> Tensor:
        return distance(state, task) <= self.goal_radius

    def dense_reward(self, state: Tensor, task: Tensor) -> Tensor:
        return -distance(state, task)

    def scene(self, task: Task) -> Scene:
        return Scene(bounds=(-1.5, 1.5, -0.5, 1.5), goal=tuple(task["goal"]), goal_radius=self.goal_radius)

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        # A point of the arc that the robot reaches soonest, and that covers a full share of the goals.
        return _references(math.sqrt(max(0, 1 - self.goal_radius**2) / 2))


class SparsePointRobot(HalfCircleFamily):
    """From the origin; the reward is 1 minus the distance near the goal, and 0 elsewhere."""

    episodes_per_trial = 3

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        gap = distance(state, task)
        return (1 - gap) * (gap <= self.goal_radius)


class SemiCircle(HalfCircleFamily):
    """The reward is 1 near the goal, and 0 elsewhere.

    Args:
        start: The ``origin``, or ``random``: uniform on [-1.5, 1.5] × [-0.5, 1.5], as BOReL collects data.
    """

    episodes_per_trial = 2
    reward_levels = (0.0, 1.0)

    def __init__(self, *, episode_steps: int = 60, goal_radius: float = 0.2, start: Start = "origin") -> None:
        super().__init__(episode_steps=episode_steps, goal_radius=goal_radius)
        checks.one_of(["origin", "random"], start=start)
        self.random_start = start == "random"

    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        state = torch.zeros_like(task)
        if self.random_start:
            state[:, 0].uniform_(-1.5, 1.5, generator=generator)
            state[:, 1].uniform_(-0.5, 1.5, generator=generator)
        return state


class Wind(PointFamily):
    """The goal is always (0, 1), and a hidden wind is added to every move. The reward is 1 near the goal."""

    rewards_vary, dynamics_vary, can_relabel = False, True, False
    reward_levels = (0.0, 1.0)

    def __init__(self, *, episode_steps: int = 75, goal_radius: float = 0.03, max_wind: float = 0.08) -> None:
        super().__init__(episode_steps=episode_steps)
        checks.positive(goal_radius=goal_radius)
        checks.non_negative(max_wind=max_wind)
        self.goal_radius, self.max_wind = goal_radius, max_wind

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"wind": rng.uniform(-self.max_wind, self.max_wind, 2).tolist()}

    def scene(self, task: Task) -> Scene:
        return Scene(bounds=(-0.8, 0.8, -0.2, 1.4), goal=(0, 1), goal_radius=self.goal_radius)

    def goal(self, like: Tensor) -> Tensor:
        return torch.arange(2, dtype=like.dtype, device=like.device)

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        return super().move(state, action, task) + task

    def success(self, state: Tensor, task: Tensor) -> Tensor:
        return distance(state, self.goal(state)) <= self.goal_radius

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def overshoot(position: Tensor, wind: Tensor, step: int) -> Tensor:
            # A gain just under 2 is the strongest that is stable, and so leaves the smallest offset.
            return head_for(position, position.lerp(self.goal(position), 1.9))

        return {
            "oracle": lambda position, wind, _: head_for(position, self.goal(position) - wind),
            "task-blind": overshoot,
        }


class EscapeRoom(PointFamily):
    """A wall on the unit circle has one door, in its upper half. The reward is 1 outside the wall."""

    episodes_per_trial = 2
    rewards_vary, dynamics_vary, can_relabel = False, True, False
    reward_levels = (0.0, 1.0)

    def __init__(self, *, episode_steps: int = 60, door_width: float = math.pi / 8) -> None:
        super().__init__(episode_steps=episode_steps)
        checks.positive(door_width=door_width)
        self.door_width = door_width

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"door": rng.uniform(0, math.pi)}

    def scene(self, task: Task) -> Scene:
        angles = task["door"] + np.linspace(self.door_width / 2, 2 * math.pi - self.door_width / 2, 100)
        return Scene(bounds=(-1.4, 1.4, -1.4, 1.4), walls=([(math.cos(a), math.sin(a)) for a in angles],))

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        target = super().move(state, action, task)
        was_outside = self.success(state, task)
        off_centre = (torch.atan2(target[..., 1], target[..., 0]) - task[..., 0]).cos()
        blocked = (was_outside != self.success(target, task)) & (off_centre < math.cos(self.door_width / 2))
        at_wall = torch.nn.functional.normalize(target, dim=-1) * (0.99 + 0.02 * was_outside).unsqueeze(-1)
        return torch.where(blocked.unsqueeze(-1), at_wall, target)

    def success(self, state: Tensor, task: Tensor) -> Tensor:
        return torch.linalg.vector_norm(state, dim=-1) > 1

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def through(position: Tensor, door: Tensor, step: int) -> Tensor:
            direction = torch.cat([door.cos(), door.sin()], -1)
            return direction / direction.abs().amax(-1, keepdim=True)

        return {"oracle": through}


class RiskyPoint(PointFamily):
    """From the origin to (1, 0) or (-1, 0), paid minus the distance.

    A third action above 0 doubles the move, and then costs 2 with probability 0.1.
    """

    episodes_per_trial = 2
    all_tasks: Sequence[Task] = ({"goal": [1, 0]}, {"goal": [-1, 0]})
    can_relabel = False
    ACCIDENT_CHANCE, ACCIDENT_COST = 0.1, 2.0

    def __init__(self, *, episode_steps: int = 20) -> None:
        super().__init__(episode_steps=episode_steps)
        self.action_space = spaces.Box(-1, 1, (3,))

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"goal": [int(rng.choice([1, -1])), 0]}

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        return state + STEP * action[..., :2].clamp(-1, 1) * (1 + (action[..., 2:] > 0))

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return -distance(state, task)

    def cost(self, action: Tensor, generator: torch.Generator) -> Tensor:
        accident = torch.empty_like(action[..., 2]).uniform_(generator=generator) < self.ACCIDENT_CHANCE
        return self.ACCIDENT_COST * (accident & (action[..., 2] > 0))

    def scene(self, task: Task) -> Scene:
        return Scene(bounds=(-1.4, 1.4, -0.7, 0.7), goal=tuple(task["goal"]), goal_radius=0.06)

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def drive(doubles_beyond: float, position: Tensor, goal: Tensor, step: int) -> Tensor:
            doubles = distance(position, goal).unsqueeze(-1) > doubles_beyond
            return torch.cat([head_for(position, goal), 2.0 * doubles - 1], -1)

        # Nearer than 0.35, a double move saves no more than the 0.2 that it costs on average.
        return {"oracle": partial(drive, 0.35), "cautious oracle": partial(drive, math.inf)}
