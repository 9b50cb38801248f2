"""A small plant, its controller and its logs, as a user would have them."""

import csv
from pathlib import Path

import gymnasium
import numpy as np

COLUMNS = {"observation": ["error"], "action": ["flow"], "episode": "move"}


class Level(gymnasium.Env):
    """A flow of -4 to 4 lowers the error by ``gain`` times a quarter of it. ``colour`` does nothing."""

    observation_space, action_space = (
        gymnasium.spaces.Box(-np.inf, np.inf, (1,)),
        gymnasium.spaces.Box(-4, 4, (1,)),
    )
    episode_steps, episodes_per_trial = 8, 1

    def __init__(self, gain=1.0, colour=0.0):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.error = self.np_random.uniform(-2, 2)
        return np.float32([self.error]), {}

    def step(self, action):
        self.error += self.np_random.normal(0, 0.01) - self.gain * float(action[0]) / 4
        return np.float32([self.error]), -abs(self.error), False, False, {}


class Relay(Level):
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def step(self, action):
        return super().step([action])


def timid(observation):
    return observation


def switch(observation):
    return int(np.sign(observation[0])) * (abs(observation[0]) > 0.2)


def reward(observation, action, next_observation):
    return -np.abs(next_observation[:, 0])


def write_logs(envs, controller=timid, noise=0.0, moves=10):
    """A file for each of ``envs`` in the folder ``logs``, and the data settings that read them."""
    rng = np.random.default_rng(0)
    Path("logs").mkdir()
    for run, env in enumerate(envs):
        with Path(f"logs/{run:02}.csv").open("w", newline="") as file:
            (writer := csv.writer(file)).writerow(["move", "error", "flow"])
            for move in range(moves):
                observation, _ = env.reset(seed=1000 + moves * run + move)
                for _ in range(env.episode_steps + 1):
                    action = controller(observation) + (rng.normal(0, noise) if noise else 0)
                    writer.writerow([move, *observation, *np.ravel(action)])
                    observation = env.step(action)[0]
    return {"columns": COLUMNS, "reward_function": "plants:reward"}


class Valves(Level):
    action_space = gymnasium.spaces.Dict(flow=Level.action_space, vent=gymnasium.spaces.Discrete(2))

    def step(self, action):
        return super().step(action["flow"])


def both(observation):
    return {"flow": observation, "vent": int(observation[0] > 0)}


_REUSED = np.zeros(1)


def thrifty(observation):
    _REUSED[:] = observation
    return _REUSED


class Road(gymnasium.Env):
    """A speed of 0 to 10 earns itself less drag. In half of all steps it is wet, and counts as ``skid``."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Box(0, 10, (1,))
    episode_steps = 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._next(), {}

    def step(self, action):
        speed = float(action[0])
        skid = speed * self.wet
        info = {"skid": skid, "one": 1} | ({} if skid else {"dry": 1})
        return self._next(), speed - speed**2 / 20, False, False, info

    def _next(self):
        self.wet = self.np_random.integers(2)
        return np.float32([self.wet])


class Unmeasured(Road):
    def step(self, action):
        return *super().step(action)[:4], {}


class Garbled(Road):
    def step(self, action):
        return *super().step(action)[:4], {"skid": np.nan if self.wet else 0}


class Gears(Road):
    action_space = gymnasium.spaces.Discrete(2)

    def step(self, action):
        return super().step([10 * action])


def careful(observation):
    return 6 - 5 * observation
