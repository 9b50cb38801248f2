"""The ant families."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from gymnasium.envs.mujoco.ant_v5 import AntEnv

from lightmeta import checks
from lightmeta.envs.bodies.base import Body, Result, along
from lightmeta.envs.family import Task


class Ant(Body, AntEnv):
    def contacts(self) -> np.ndarray:
        return self.data.cfrc_ext.clip(-1, 1).ravel()

    def contact_penalty(self) -> float:
        return 5e-4 * np.square(self.contacts()).sum()

    def offset(self) -> np.ndarray:
        """From the goal to the torso."""
        return self.position() - self.task["goal"]


class AntDir(Ant):
    """The reward is the velocity along a hidden direction, an angle. It observes 27 numbers.

    Args:
        directions: ``two`` is forwards or backwards, and ``any`` is uniform on the circle.
    """

    split_sizes: Mapping[str, int | None] = {"train": 100, "val": 10, "test": 30}

    def __init__(self, *, directions: Literal["two", "any"] = "two", **kwargs: Any) -> None:
        checks.one_of(["two", "any"], directions=directions)
        self.all_tasks = [{"direction": 0.0}, {"direction": math.pi}] if directions == "two" else None
        super().__init__(**kwargs)
        self._ezpickle_kwargs["directions"] = directions

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"direction": math.pi * (int(rng.integers(2)) if self.all_tasks else rng.uniform(0, 2))}

    def _get_obs(self) -> np.ndarray:
        return self.state_vector()[2:]

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        reward = along(velocity, self.task["direction"]) + 1 - 0.5 * effort - self.contact_penalty()
        return Result(reward, not self.is_healthy, {})


class AntGoal(Ant):
    """The reward is minus the L1 distance to a goal in the disc of radius 3. It observes 113 numbers."""

    split_sizes: Mapping[str, int | None] = {"train": 150, "val": 10, "test": 30}

    def sample_task(self, rng: np.random.Generator) -> Task:
        angle, radius = rng.uniform(0, 2 * math.pi), 3 * math.sqrt(rng.uniform())
        return {"goal": [radius * math.cos(angle), radius * math.sin(angle)]}

    def _get_obs(self) -> np.ndarray:
        return np.concatenate([self.state_vector(), self.contacts()])

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        return Result(-np.abs(self.offset()).sum() - 0.1 * effort - self.contact_penalty(), False, {})


class AntSemiCircle(Ant):
    """The reward is 1 within 0.2 of a goal on the upper half of the unit circle. It observes 29 numbers."""

    split_sizes: Mapping[str, int | None] = {"train": 80, "val": 10, "test": 20}
    has_dense_reward = True

    def sample_task(self, rng: np.random.Generator) -> Task:
        angle = rng.uniform(0, math.pi)
        return {"goal": [math.cos(angle), math.sin(angle)]}

    def _get_obs(self) -> np.ndarray:
        return self.state_vector()

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        success = bool(np.linalg.norm(self.offset()) <= 0.2)
        dense_reward = -np.abs(self.offset()).sum() - 0.1 * effort
        return Result(success - 0.1 * effort, False, {"success": success, "dense_reward": dense_reward})

    def relabel(self, before: np.ndarray, action: np.ndarray, after: np.ndarray, task: Task) -> np.ndarray:
        return (np.linalg.norm(after[:, :2] - task["goal"], axis=1) <= 0.2) - 0.1 * np.square(action).sum(1)
