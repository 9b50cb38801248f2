"""The walker and the hopper, with bodies that differ from task to task."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.envs.mujoco.walker2d_v5 import Walker2dEnv

from lightmeta.envs.adapters.physics import refresh
from lightmeta.envs.families.bodies.base import HEALTH, Body, Result
from lightmeta.envs.tasks import Task

# Each entry of these arrays is multiplied by its own base ** u, with u uniform on [-3, 3].
BASES = {"body_mass": 1.5, "body_inertia": 1.5, "dof_damping": 1.3, "geom_friction": 1.5}


class RandomParameters(Body):
    """A task holds a factor for every mass, inertia, damping and friction. The reward is forward speed."""

    rewards_vary, dynamics_vary = False, True
    weights: Mapping[str, float] = {
        "forward_reward_weight": 1.0,
        "ctrl_cost_weight": 1e-3,
        "healthy_reward": 1.0,
    }
    inherited: tuple[str, ...] = (*HEALTH, "healthy_angle_range", "healthy_state_range")
    inherited += ("exclude_current_positions_from_observation",)

    @cached_property
    def originals(self) -> dict[str, np.ndarray]:
        return {name: getattr(self.model, name).copy() for name in BASES}

    def sample_task(self, rng: np.random.Generator) -> Task:
        factors = {name: BASES[name] ** rng.uniform(-3, 3, own.shape) for name, own in self.originals.items()}
        return {name: each.tolist() for name, each in factors.items()}

    def set_task(self, task: Task) -> None:
        super().set_task(task)
        for name, values in self.originals.items():
            getattr(self.model, name)[...] = values * task[name]
        refresh(self.model, BASES)

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        return Result(self.pay(velocity[0], effort), self.has_fallen(), {"x_velocity": velocity[0]})


class WalkerRandParams(RandomParameters, Walker2dEnv):
    """It observes 17 numbers."""


class HopperRandParams(RandomParameters, HopperEnv):
    """It observes 11 numbers."""
