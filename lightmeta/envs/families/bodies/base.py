"""What the MuJoCo families share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.utils import EzPickle

from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.internals import gymnasium_setting
from lightmeta.settings import checks

# Gymnasium's arguments for what every family keeps of its env.
SIMULATION = ("xml_file", "frame_skip", "reset_noise_scale", "default_camera_config")
RENDERING = ("render_mode", "width", "height", "camera_id", "camera_name", "max_geom", "visual_options")
HEALTH = ("terminate_when_unhealthy", "healthy_z_range")


class Result(NamedTuple):
    reward: float
    terminated: bool
    info: dict[str, Any]


class Body(MujocoEnv):
    """Put before one of Gymnasium's envs, it keeps its model, resets and rendering, and adds a task.

    Attributes:
        weights: The terms of its reward, by Gymnasium's names for their arguments, with its own defaults.
        inherited: Gymnasium's other arguments that have an effect on it. The rest are refused.
    """

    weights: Mapping[str, float]
    inherited: Sequence[str] = ()
    episodes_per_trial = 2
    dynamics_vary = False
    evaluation_trials: Mapping[str, int] = {"val": 4, "test": 20}

    def __init__(self, *, episode_steps: int = 200, **kwargs: Any) -> None:
        checks.positive(episode_steps=episode_steps)
        if unused := kwargs.keys() - {*self.weights, *self.inherited, *SIMULATION, *RENDERING}:
            raise ConfigError(
                f"{type(self).__name__} has no use for the argument {min(unused)}. Of its reward and its "
                f"endings, you can set {', '.join([*self.weights, *self.inherited])}."
            )
        self.episode_steps = episode_steps
        # Gymnasium's default camera stands still, and the body would run out of the picture.
        camera: Any = {} if "camera_id" in kwargs else {"camera_name": "track"}
        super().__init__(**camera | dict(self.weights) | kwargs)
        EzPickle.__init__(self, episode_steps=episode_steps, **kwargs)  # type: ignore[arg-type]
        self.observation_space = spaces.Box(-np.inf, np.inf, self._get_obs().shape, np.float64)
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

    def _get_obs(self) -> np.ndarray:
        return super()._get_obs()  # type: ignore[misc]

    def position(self) -> np.ndarray:
        """The place whose change over a step is the velocity: the root's first two coordinates."""
        return self.data.qpos[:2].copy()

    def judge(self, velocity: np.ndarray, effort: float) -> Result:
        """The result of the step just taken; ``effort`` is ‖a‖²."""
        raise NotImplementedError

    def pay(self, progress: float, effort: float) -> float:
        """The terms of the reward that most bodies share, with the weights that Gymnasium keeps."""
        bonus = gymnasium_setting(self, "healthy_reward") if "healthy_reward" in self.weights else 0
        forward = gymnasium_setting(self, "forward_reward_weight")
        return forward * progress + bonus - gymnasium_setting(self, "ctrl_cost_weight") * effort

    def has_fallen(self) -> bool:
        return gymnasium_setting(self, "terminate_when_unhealthy") and not self.is_healthy  # type: ignore[attr-defined]

    def reset_model(self) -> np.ndarray:
        self._elapsed = 0
        return super().reset_model()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        before = self.position()
        # This also computes the contact forces, which MuJoCo would leave at zero.
        self._step_mujoco_simulation(action, self.frame_skip)
        self._elapsed += 1
        reward, terminated, info = self.judge((self.position() - before) / self.dt, np.dot(action, action))
        if self.render_mode == "human":
            self.render()
        return self._get_obs(), float(reward), bool(terminated), self._elapsed >= self.episode_steps, info


def along(velocity: np.ndarray, angle: float) -> float:
    return velocity[0] * np.cos(angle) + velocity[1] * np.sin(angle)
