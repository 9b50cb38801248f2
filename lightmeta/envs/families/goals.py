"""Point robots that are shown their goal, in Gymnasium's convention."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightmeta.envs.batched import SingleEnv
from lightmeta.envs.families.camera import Camera
from lightmeta.envs.families.point import STEP, PointFamily, distance, head_for
from lightmeta.envs.family import Controller
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.settings import checks
from lightmeta.spec import GOAL_KEYS, Scene, Spec

GOAL_RADIUS = 0.1
VIEW, BLUR = 1.3, 0.16
# The red channel is the robot's alone, so a floor has only green and blue.
PLAIN_FLOOR = 0.3

# A box is its lower left corner, and then its upper right.
ARENA, CUP, UNDER_CUP = ((-1, -1), (1, 1)), ((-0.3, -0.2), (0.3, 0.2)), ((-0.3, -0.9), (0.3, -0.5))
RIM, SIDE, BOTTOM = 0.5, 0.5, -0.3


class GoalPoint(PointFamily):
    """Starts and goals are uniform on [-1, 1]². The reward is 0 within 0.1 of the goal, and -1 elsewhere.

    Args:
        start: ``random``, or always at the ``origin``, from where the rest has to be explored.
        image_size: Observe RGB images of this height and width, in place of positions.
        varied_floor: Each task has a ``floor`` of its own, the green and the blue of those images.
    """

    wall: Sequence[tuple[float, float]] = ()
    has_dense_reward, can_relabel = True, False
    split_sizes: Mapping[str, int | None] = {"train": None, "val": 100, "test": 500}
    evaluation_trials: Mapping[str, int] = {"val": 100, "test": 500}
    parallel_envs = 100

    def __init__(
        self,
        *,
        episode_steps: int = 50,
        start: Literal["random", "origin"] = "random",
        image_size: int | None = None,
        varied_floor: bool = False,
    ) -> None:
        super().__init__(episode_steps=episode_steps)
        checks.one_of(["random", "origin"], start=start)
        if varied_floor and image_size is None:
            raise ConfigError("varied_floor shows only in images. Set image_size too.")
        self.starts_anywhere, self.varied_floor = start == "random", varied_floor
        self._camera = None if image_size is None else Camera(image_size, VIEW, BLUR)
        self._view: gymnasium.Space = spaces.Box(-1, 1, (2,))
        if image_size is not None:
            self._view = spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)
        self.observation_space = spaces.Dict(dict.fromkeys(GOAL_KEYS, self._view))

    def sample_task(self, rng: np.random.Generator) -> Task:
        start, goal = (rng.uniform(*ARENA).tolist() for _ in range(2))
        floor = {"floor": rng.uniform(0.1, 0.9, 2).tolist()} if self.varied_floor else {}
        return {"start": start if self.starts_anywhere else [0.0, 0.0], "goal": goal, **floor}

    # A task's numbers follow its sorted keys: floor, goal, start.
    def start(self, task: Tensor, generator: torch.Generator) -> Tensor:
        return task[..., -2:].clamp(-1, 1)

    def goal(self, task: Tensor) -> Tensor:
        return task[..., -4:-2]

    def move(self, state: Tensor, action: Tensor, task: Tensor) -> Tensor:
        arrival = super().move(state, action, task).clamp(-1, 1)
        for first, last in pairwise(self.wall):
            arrival = torch.where(_crosses(state, arrival, first, last).unsqueeze(-1), state, arrival)
        return arrival

    def success(self, state: Tensor, task: Tensor) -> Tensor:
        return distance(state, self.goal(task)) <= GOAL_RADIUS

    def reward(self, state: Tensor, task: Tensor) -> Tensor:
        return self.success(state, task).float() - 1

    def dense_reward(self, state: Tensor, task: Tensor) -> Tensor:
        return -distance(state, self.goal(task))

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        achieved, desired = (self._look(place, task) for place in (state, self.goal(task).clamp(-1, 1)))
        return torch.cat([achieved, desired, achieved], -1)

    def _look(self, position: Tensor, task: Tensor) -> Tensor:
        if self._camera is None:
            return position
        floor = task[:, :2].clamp(0, 1) if self.varied_floor else torch.full_like(position, PLAIN_FLOOR)
        x = self._camera.centres(position.device)
        y, lit = x.flip(0).unsqueeze(1), torch.ones(len(x), len(x), device=x.device)
        half_pixel = VIEW / len(x)
        for first, last in pairwise(self.wall):
            (left, right), (bottom, top) = map(sorted, zip(first, last, strict=True))
            gap = torch.maximum((x - x.clamp(left, right)).abs(), (y - y.clamp(bottom, top)).abs())
            lit = lit * (gap > half_pixel)
        ground = (255 * lit.unsqueeze(-1) * floor[:, None, None]).round()
        return torch.cat([self._camera.spot(position).unsqueeze(-1), ground], -1).flatten(1)

    def position(self, observation: Tensor) -> Tensor:
        achieved = observation[..., : spaces.flatdim(self._view)]
        return achieved if self._camera is None else self._camera.red_spot(achieved)

    def scene(self, task: Task) -> Scene:
        walls = (self.wall,) if self.wall else ()
        return Scene(bounds=(-1, 1, -1, 1), goal=tuple(task["goal"]), goal_radius=GOAL_RADIUS, walls=walls)

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        return {"straight": lambda seen, task, _: head_for(self.position(seen), self.goal(task))}

    def single_env(self, render_mode: str | None) -> gymnasium.Env:
        return SingleGoalEnv(self, render_mode)


class UWall(GoalPoint):
    """The same, around a thin wall in the form of a cup. A move that would cross it is cancelled.

    Args:
        hard_test: Validation and test tasks start inside the cup, with the goal just under it.
    """

    wall = ((-SIDE, RIM), (-SIDE, BOTTOM), (SIDE, BOTTOM), (SIDE, RIM))

    def __init__(self, *, hard_test: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hard_test = hard_test

    def sample_held_out_task(self, rng: np.random.Generator) -> Task:
        task = self.sample_task(rng)
        if not self.hard_test:
            return task
        return task | {"start": rng.uniform(*CUP).tolist(), "goal": rng.uniform(*UNDER_CUP).tolist()}


def _crosses(before: Tensor, after: Tensor, first: Sequence[float], last: Sequence[float]) -> Tensor:
    """Whether each move crosses the upright or level wall between ``first`` and ``last``."""
    across = 0 if first[0] == last[0] else 1
    low, high = sorted([first[1 - across], last[1 - across]])
    # A robot on the line itself counts as above it or to its right.
    near, far = before[..., across] - first[across], after[..., across] - first[across]
    meeting = before[..., 1 - across].lerp(after[..., 1 - across], near / (near - far))
    # The margin closes the corners to rounding errors.
    return ((near >= 0) != (far >= 0)) & (meeting >= low - 1e-4 * STEP) & (meeting <= high + 1e-4 * STEP)


class SingleGoalEnv(SingleEnv):
    """Adds what hindsight relabelling asks of a Gymnasium goal env. Goals can have leading axes."""

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        assert isinstance(self.observation_space, spaces.Dict)
        axes = len(self.observation_space["achieved_goal"].shape or ())
        flat = (torch.tensor(np.float32(goal)).flatten(-axes) for goal in (achieved_goal, desired_goal))
        return (distance(*map(self.family.position, flat)) <= GOAL_RADIUS).numpy() - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> bool:
        return False

    compute_truncated = compute_terminated
