"""A mask behind a wrapper that changes actions."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lightmeta import ConfigError, TaskDataModule


class Doors(gymnasium.Env):
    """At first every door is open, so that no look at one mask could tell."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(3)
    episode_steps = 3

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.int8([1, 1, 1])}

    def step(self, action):
        return 1, 0.0, False, False, {"action_mask": np.int8([1, 1, 0])}


class AskedDoors(Doors):
    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 0.0, False, False, {}

    def action_masks(self):
        return np.int8([1, 1, 0])


class Reversed(gymnasium.ActionWrapper):
    def action(self, action):
        return 2 - action


class ReversedWithMethod(Reversed):
    def action_masks(self):
        return self.env.action_masks()[::-1]


class ReversedInfo(gymnasium.Wrapper):
    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return observation, {"action_mask": info["action_mask"][::-1]}

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"action_mask": info["action_mask"][::-1]}


class FromOne(gymnasium.ActionWrapper):
    action_space = gymnasium.spaces.Discrete(3, start=1)

    def action(self, action):
        return action - 1


class CopiesMask(ReversedInfo):
    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return observation, {"action_mask": info["action_mask"].astype(bool)}

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"action_mask": info["action_mask"].astype(bool)}


class PlainlyReversed(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(2 - action)


class ReversedInPlace(Reversed):
    def step(self, action):
        *outcome, info = super().step(action)
        info["action_mask"][:] = info["action_mask"][::-1].copy()
        return *outcome, info


class Shielded(gymnasium.ActionWrapper):
    def action(self, action):
        return action if self.env.action_masks()[action] else 0


class Spoken(Doors):
    action_space = gymnasium.spaces.Text(5)


class Speaking(gymnasium.ActionWrapper):
    action_space = gymnasium.spaces.Discrete(3)

    def action(self, action):
        return "door" + str(action)


def copies(kind, num_envs):
    return kind([lambda: Reversed(Doors())] * num_envs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Reversed(Doors()),
        lambda: gymnasium.wrappers.RecordEpisodeStatistics(Reversed(AskedDoors())),
        lambda: CopiesMask(Reversed(Doors())),
        lambda: PlainlyReversed(Doors()),
        partial(copies, SyncVectorEnv),
        partial(copies, AsyncVectorEnv),
    ],
)
def test_a_mask_of_other_actions_is_refused(make):
    with pytest.raises(ConfigError, match="Reversed remaps the env's actions but not their mask"):
        TaskDataModule(make, num_envs=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ReversedWithMethod(AskedDoors()),
        lambda: ReversedInfo(Reversed(Doors())),
        lambda: FromOne(Doors()),
        lambda: ReversedInPlace(Doors()),
        lambda: Shielded(AskedDoors()),
        lambda: Speaking(Spoken()),
        lambda: gymnasium.wrappers.StickyAction(Doors(), 0.25),
    ],
)
def test_a_mask_that_still_fits_is_taken(make):
    assert TaskDataModule(make).spec.has_action_mask
