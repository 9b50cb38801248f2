"""A small industrial plant in its own units, with a dead time, and the controller that it would come with."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from lightmeta.envs.tasks import Task
from lightmeta.settings import checks

STEP_SECONDS, MOST_KILOWATTS, SENSOR_NOISE = 5.0, 12.0, 0.05
# In kJ for each litre and kelvin.
HEAT_CAPACITY = 4.186
RANGES = {"flow": (2.5, 5.0), "volume": (2.0, 4.0), "inlet": (8.0, 18.0), "dead_time": (10.0, 40.0)}


class WaterHeater(gymnasium.Env):
    """Water flows through a stirred, heated tank, and then down a pipe to a thermometer.

    It observes that reading in °C, and the set point less the reading. The action is the power in kW, and
    the reward is minus the true gap at the thermometer. A task is the ``flow`` in L/min, the tank's
    ``volume`` in L, the ``inlet`` in °C, and the pipe's ``dead_time`` in seconds.
    """

    episodes_per_trial, rewards_vary = 1, False
    split_sizes: Mapping[str, int | None] = {"train": None, "val": 20, "test": 100}

    def __init__(self, *, episode_steps: int = 100) -> None:
        checks.positive(episode_steps=episode_steps)
        self.episode_steps = episode_steps
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gymnasium.spaces.Box(0, MOST_KILOWATTS, (1,))
        self.set_task(self.sample_task(np.random.default_rng(0)))

    def sample_task(self, rng: np.random.Generator) -> Task:
        return {name: rng.uniform(*ends) for name, ends in RANGES.items()}

    def set_task(self, task: Task) -> None:
        checks.positive(flow=task["flow"], volume=task["volume"])
        checks.non_negative(dead_time=task["dead_time"])
        self.task = task

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """It has been steady at one temperature, and gets a new set point."""
        super().reset(seed=seed)
        start, self.set_point = self.np_random.uniform(25, 40, 2)
        # The tank's temperature after each step so far, the latest first.
        self.tank = deque([start])
        return self._reading(start), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        power, flow = min(max(float(action[0]), 0), MOST_KILOWATTS), self.task["flow"] / 60
        steady = self.task["inlet"] + power / (HEAT_CAPACITY * flow)
        left = math.exp(-STEP_SECONDS * flow / self.task["volume"])
        self.tank.appendleft(steady + left * (self.tank[0] - steady))
        steps, share = divmod(self.task["dead_time"] / STEP_SECONDS, 1)
        later, earlier = (self.tank[min(int(steps) + back, len(self.tank) - 1)] for back in (0, 1))
        outlet = later + share * (earlier - later)
        error = abs(self.set_point - outlet)
        return self._reading(outlet), -error, False, len(self.tank) > self.episode_steps, {"error": error}

    def _reading(self, outlet: float) -> np.ndarray:
        reading = outlet + self.np_random.normal(0, SENSOR_NOISE)
        return np.array([reading, self.set_point - reading], np.float32)


def reward(observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray) -> np.ndarray:
    """The rewards of a batch of logged steps, as far as the thermometer shows them."""
    return -np.abs(next_observation[:, 1])


class HeaterPID:
    """Feed-forward for the middle of the ranges, and a PID on the error. It acts on one env."""

    def __init__(
        self, gain: float = 0.4, integral_seconds: float = 60, derivative_seconds: float = 10
    ) -> None:
        self.gain, self.integral_seconds, self.derivative_seconds = gain, integral_seconds, derivative_seconds
        self.reset()

    def reset(self) -> None:
        self.integral = 0.0
        self.last: float | None = None

    def act(self, observation: np.ndarray) -> np.ndarray:
        reading, error = map(float, observation)
        flow, inlet = (sum(RANGES[name]) / 2 for name in ("flow", "inlet"))
        rise, self.last = 0 if self.last is None else (reading - self.last) / STEP_SECONDS, reading
        power = HEAT_CAPACITY * flow / 60 * (reading + error - inlet) + self.integral
        power += self.gain * (error - self.derivative_seconds * rise)
        # It winds no further into a limit.
        if (power < MOST_KILOWATTS or error < 0) and (power > 0 or error > 0):
            self.integral += self.gain * error * STEP_SECONDS / self.integral_seconds
        return np.array([min(max(power, 0), MOST_KILOWATTS)], np.float32)
