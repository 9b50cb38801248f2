"""The half-cheetah families, on Gymnasium's MuJoCo model."""

from collections.abc import Mapping, Sequence
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.utils import EzPickle

from lightmeta import checks
from lightmeta.envs.family import Task


class Cheetah(HalfCheetahEnv):
    """Observes 20 numbers: joint positions without x, velocities, and the torso's position.

    Args:
        observe_torso: Whether the torso's position is observed, as in PEARL's code. Without it there are 17.
    """

    episodes_per_trial = 2
    dynamics_vary = False
    evaluation_trials: Mapping[str, int] = {"val": 4, "test": 20}

    def __init__(self, *, episode_steps: int = 200, observe_torso: bool = True, **kwargs: Any) -> None:
        checks.positive(episode_steps=episode_steps)
        self.episode_steps, self.observe_torso = episode_steps, observe_torso
        super().__init__(**kwargs)
        EzPickle.__init__(self, episode_steps=episode_steps, observe_torso=observe_torso, **kwargs)
        self.observation_space = spaces.Box(-np.inf, np.inf, (17 + 3 * observe_torso,), np.float64)
        self.set_task(self.sample_task(np.random.default_rng(0)))

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        # MuJoCo prints a notice about Gymnasium's model file for each env, and logs it in the working folder.
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _: None)
        try:
            return super()._initialize_simulation()
        finally:
            mujoco.set_mju_user_warning(handler)

    def sample_task(self, rng: np.random.Generator) -> Task:
        raise NotImplementedError

    def set_task(self, task: Task) -> None:
        self.task = task

    def task_reward(self, velocity: float) -> float:
        raise NotImplementedError

    def _get_obs(self) -> np.ndarray:
        torso = [self.get_body_com("torso")] if self.observe_torso else []
        return np.concatenate([self.data.qpos[1:], self.data.qvel, *torso])

    def reset_model(self) -> np.ndarray:
        self._elapsed = 0
        return super().reset_model()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        observation, _, _, _, info = super().step(action)
        self._elapsed += 1
        velocity = info["x_velocity"]
        reward = float(self.task_reward(velocity) - 0.05 * np.square(action).sum())
        return observation, reward, False, self._elapsed >= self.episode_steps, {"x_velocity": velocity}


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
