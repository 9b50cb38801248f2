"""The half-cheetah families."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

from lightmeta.envs.families.bodies.base import Body, Result
from lightmeta.envs.tasks import Task


class Cheetah(Body, HalfCheetahEnv):
    """Observes 20 numbers: joint positions without x, velocities, and the torso's position.

    Args:
        observe_torso: Whether the torso's position is observed, as in PEARL's code. Without it there are 17.
    """

    weights: Mapping[str, float] = {"forward_reward_weight": 1.0, "ctrl_cost_weight": 0.05}

    def __init__(self, *, observe_torso: bool = True, **kwargs: Any) -> None:
        self.observe_torso = observe_torso
        super().__init__(**kwargs)
        self._ezpickle_kwargs["observe_torso"] = observe_torso

    def task_reward(self, velocity: float) -> float:
        raise NotImplementedError

    def _get_obs(self) -> np.ndarray:
        torso = [self.data.xpos[1]] if self.observe_torso else []
        return np.concatenate([self.data.qpos[1:], self.data.qvel, *torso])

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        return Result(self.pay(self.task_reward(velocity[0]), effort), False, {"x_velocity": velocity[0]})


class CheetahDir(Cheetah):
    """The reward is the velocity along a hidden direction, +1 or -1."""

    all_tasks: Sequence[Task] = ({"direction": 1}, {"direction": -1})

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"direction": int(rng.choice([1, -1]))}

    def task_reward(self, velocity: float) -> float:
        return self.task["direction"] * velocity


class CheetahVel(Cheetah):
    """The reward is minus the gap to a hidden velocity, which is uniform on [0, 3]."""

    split_sizes: Mapping[str, int | None] = {"train": 100, "val": 10, "test": 30}

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"velocity": rng.uniform(0, 3)}

    def task_reward(self, velocity: float) -> float:
        return -abs(velocity - self.task["velocity"])


class CheetahMiswired(Cheetah):
    """The reward is the forward velocity, but each motor may be reversed, and the two legs' cables swapped.

    A task has the ``signs`` of the six motors, and whether the legs are ``swapped``, as 0 or 1.
    """

    rewards_vary, dynamics_vary = False, True
    split_sizes: Mapping[str, int | None] = {"train": None, "val": 10, "test": 30}

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {"signs": rng.choice([1, -1], 6).tolist(), "swapped": int(rng.integers(2))}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        return super().step(np.roll(action, 3 * self.task["swapped"]) * self.task["signs"])

    def task_reward(self, velocity: float) -> float:
        return velocity
