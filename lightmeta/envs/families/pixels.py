"""The point robot, seen from above."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightmeta.envs.families.camera import Camera
from lightmeta.envs.families.point import PointRobot
from lightmeta.envs.family import Controller
from lightmeta.envs.tasks import Task
from lightmeta.spec import Scene, Spec

# The image spans [-VIEW, VIEW]². A robot beyond EDGE is drawn there, so that it is always in sight.
VIEW, EDGE, BLUR = 1.4, 1.3, 0.12


class PixelPointRobot(PointRobot):
    """``PointRobot`` as an RGB image: the robot is a red spot, and the goal is hidden."""

    shows_goal = can_relabel = False
    split_sizes: Mapping[str, int | None] = {"train": None, "val": 100, "test": 400}
    evaluation_trials: Mapping[str, int] = {"val": 100, "test": 400}
    parallel_envs = 50

    def __init__(self, *, episode_steps: int = 20, image_size: int = 32) -> None:
        super().__init__(episode_steps=episode_steps)
        self.image_size, self._camera = image_size, Camera(image_size, VIEW, BLUR)
        self.observation_space = spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)

    def _spot(self, position: Tensor) -> Tensor:
        return self._camera.spot(position.clamp(-EDGE, EDGE))

    def observe(self, state: Tensor, task: Tensor) -> Tensor:
        robot = self._spot(state)
        blank = torch.zeros_like(robot)
        return torch.stack([robot, self._spot(task) if self.shows_goal else blank, blank], -1).flatten(1)

    def draw(self, state: Tensor, task: Task) -> np.ndarray:
        image = self.observe(state[None], torch.tensor([task["goal"]]))
        return image.view(self.image_size, self.image_size, 3).byte().numpy()

    def position(self, observation: Tensor) -> Tensor:
        return self._camera.red_spot(observation)

    def scene(self, task: Task) -> Scene | None:  # type: ignore[override]
        return None

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def looking(controller: Controller) -> Controller:
            return lambda observation, goal, step: controller(self.position(observation), goal, step)

        return {name: looking(controller) for name, controller in super().reference_controllers(spec).items()}


class PixelReach(PixelPointRobot):
    """The same, with the goal drawn as a green spot. Nothing is hidden, so a trial is one episode."""

    shows_goal, episodes_per_trial = True, 1
