"""The ant families."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from gymnasium.envs.mujoco.ant_v5 import AntEnv

from lightmeta.envs.families.bodies.base import HEALTH, Body, Result, along
from lightmeta.envs.tasks import Task
from lightmeta.settings import checks


class Ant(Body, AntEnv):
    def offset(self) -> np.ndarray:
        """From the goal to the torso."""
        return self.position() - self.task["goal"]


class AntDir(Ant):
    """The reward is the velocity along a hidden direction, an angle. It observes 27 numbers.

    Args:
        directions: ``two`` is forwards or backwards, ``radian`` is one radian to either side, as in RESeL's
            code, and ``any`` is uniform on the circle.
    """

    split_sizes: Mapping[str, int | None] = {"train": 100, "val": 10, "test": 30}
    weights: Mapping[str, float] = {
        "forward_reward_weight": 1.0,
        "ctrl_cost_weight": 0.5,
        "contact_cost_weight": 5e-4,
        "healthy_reward": 1.0,
    }
    inherited = (*HEALTH, "contact_force_range")

    def __init__(self, *, directions: Literal["two", "radian", "any"] = "two", **kwargs: Any) -> None:
        checks.one_of(["two", "radian", "any"], directions=directions)
        angles = {"two": (0.0, math.pi), "radian": (1.0, -1.0)}.get(directions, ())
        self.all_tasks = [{"direction": angle} for angle in angles] or None
        super().__init__(**kwargs)
        self._ezpickle_kwargs["directions"] = directions

    def sample_task(self, rng: np.random.Generator) -> Task:
        if self.all_tasks:
            return dict(self.all_tasks[int(rng.integers(2))])
        return {"direction": math.pi * rng.uniform(0, 2)}

    def _get_obs(self) -> np.ndarray:
        return self.state_vector()[2:]

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        reward = self.pay(along(velocity, self.task["direction"]), effort) - self.contact_cost
        return Result(reward, self.has_fallen(), {})


class AntGoal(Ant):
    """The reward is minus the L1 distance to a goal in the disc of radius 3. It observes 113 numbers."""

    split_sizes: Mapping[str, int | None] = {"train": 150, "val": 10, "test": 30}
    weights: Mapping[str, float] = {"ctrl_cost_weight": 0.1, "contact_cost_weight": 5e-4}
    inherited = ("contact_force_range",)

    def sample_task(self, rng: np.random.Generator) -> Task:
        angle, radius = rng.uniform(0, 2 * math.pi), 3 * math.sqrt(rng.uniform())
        return {"goal": [radius * math.cos(angle), radius * math.sin(angle)]}

    def _get_obs(self) -> np.ndarray:
        return np.concatenate([self.state_vector(), self.contact_forces.ravel()])

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        cost = self._ctrl_cost_weight * effort + self.contact_cost
        return Result(-np.abs(self.offset()).sum() - cost, False, {})


class AntSemiCircle(Ant):
    """The reward is 1 within 0.2 of a goal on the upper half of the unit circle. It observes 29 numbers."""

    split_sizes: Mapping[str, int | None] = {"train": 80, "val": 10, "test": 20}
    has_dense_reward = True
    weights: Mapping[str, float] = {"ctrl_cost_weight": 0.1}

    def sample_task(self, rng: np.random.Generator) -> Task:
        angle = rng.uniform(0, math.pi)
        return {"goal": [math.cos(angle), math.sin(angle)]}

    def _get_obs(self) -> np.ndarray:
        return self.state_vector()

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        success = bool(np.linalg.norm(self.offset()) <= 0.2)
        cost = self._ctrl_cost_weight * effort
        dense_reward = -np.abs(self.offset()).sum() - cost
        return Result(success - cost, False, {"success": success, "dense_reward": dense_reward})

    def relabel(self, before: np.ndarray, action: np.ndarray, after: np.ndarray, task: Task) -> np.ndarray:
        success = np.linalg.norm(after[:, :2] - task["goal"], axis=1) <= 0.2
        return success - self._ctrl_cost_weight * np.square(action).sum(1)
