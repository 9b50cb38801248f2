"""The humanoid family."""

import math
from collections.abc import Mapping

import numpy as np
from gymnasium.envs.mujoco.humanoid_v5 import HumanoidEnv

from lightmeta.envs.families.bodies.base import HEALTH, Body, Result, along
from lightmeta.envs.tasks import Task


class HumanoidDir(Body, HumanoidEnv):
    """The reward is the centre of mass's velocity along a hidden angle. It observes 376 numbers."""

    split_sizes: Mapping[str, int | None] = {"train": 100, "val": 10, "test": 30}
    weights: Mapping[str, float] = {
        "forward_reward_weight": 1.25,
        "ctrl_cost_weight": 0.1,
        "contact_cost_weight": 5e-7,
        "healthy_reward": 5.0,
    }
    inherited = (*HEALTH, "contact_cost_range")

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"direction": rng.uniform(0, 2 * math.pi)}

    def _get_obs(self) -> np.ndarray:
        data = self.data
        parts = data.qpos[2:], data.qvel, data.cinert, data.cvel, data.qfrc_actuator, data.cfrc_ext
        return np.concatenate(parts, axis=None)

    def position(self) -> np.ndarray:
        return self.model.body_mass @ self.data.xipos[:, :2] / self.model.body_mass.sum()

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        reward = self.pay(along(velocity, self.task["direction"]), effort) - self.contact_cost
        return Result(reward, self.has_fallen(), {})
