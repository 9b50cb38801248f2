"""Running statistics of observations and rewards. They are buffers, so they travel with the weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightmeta.functional import discounted_sums
from lightmeta.spec import Experience, Spec, Steps, Transitions

_CLIP = 10.0


class Evidence(NamedTuple):
    """What steps reveal about the task, each ``[..., size]`` and on the scale that networks read.

    Attributes:
        action: As the env applied it, clipped to [-1, 1].
        change: s′ - s on its own scale, which is where a task's dynamics show.
    """

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    change: Tensor


class RunningMoments(nn.Module):
    """The mean and variance of all rows so far. Any split of the rows gives the same result."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        # float64, because a float32 count stops growing at 2²⁴.
        self.register_buffer("count", torch.tensor(1e-4, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    @torch.no_grad()
    def update(self, rows: Tensor, sum_over_ranks: Callable[[Tensor], Tensor] = lambda sums: sums) -> None:
        """Take in ``rows [n, size]``, together with the rows of the other ranks."""
        deviation = rows.double() - self.mean
        sums = [deviation.new_full((1,), len(rows)), deviation.sum(0), deviation.square().sum(0)]
        added, total, squares = sum_over_ranks(torch.cat(sums)).split([len(part) for part in sums])
        count = self.count + added[0]
        self.variance.copy_((self.count * self.variance + squares) / count - (total / count).square())
        self.mean.add_(total / count)
        self.count.copy_(count)
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + 1e-7).rsqrt())

    def forward(self, values: Tensor) -> Tensor:
        """Standardise ``[..., size]``, and clip at ten standard deviations."""
        return ((values - self.shift) * self.scale).clamp(-_CLIP, _CLIP)


class Normalizer(nn.Module):
    """Turns raw steps into network inputs and learning rewards. What is switched off passes unchanged.

    Args:
        inputs: Standardise what networks read: observations, their changes, and rewards as evidence.
        returns: Divide the rewards that values learn from by the spread of the discounted return.
    """

    def __init__(self, spec: Spec, *, inputs: bool, returns: bool, discount: float) -> None:
        super().__init__()
        self.discount = discount
        self.observations = RunningMoments(spec.observation_size) if inputs else None
        self.changes = RunningMoments(spec.observation_size) if inputs else None
        self.rewards = RunningMoments(1) if inputs else None
        self.returns = RunningMoments(1) if returns else None

    def update(self, trials: Steps, sum_over_ranks: Callable[[Tensor], Tensor] = lambda sums: sums) -> None:
        """Take in the valid steps of ``trials [trials, time]``."""
        valid = trials.valid.bool()
        if self.observations and self.changes and self.rewards:
            self.observations.update(trials.observation[valid], sum_over_ranks)
            self.changes.update((trials.next_observation - trials.observation)[valid], sum_over_ranks)
            self.rewards.update(trials.reward[valid].unsqueeze(-1), sum_over_ranks)
        if self.returns:
            # G ← r + γG runs forwards in time, and restarts with each episode.
            carried = self.discount * (1 - trials.episode_start)
            returns = discounted_sums(trials.reward.flip(-1), carried.flip(-1)).flip(-1)
            self.returns.update(returns[valid].unsqueeze(-1), sum_over_ranks)

    def observation(self, observation: Tensor) -> Tensor:
        """``[..., observation_size]``, as a network should read it."""
        return self.observations(observation) if self.observations else observation

    def evidence(self, steps: Steps | Experience) -> Evidence:
        """Raw steps as an encoder or a decoder should read them."""
        change, reward = steps.next_observation - steps.observation, steps.reward.unsqueeze(-1)
        return Evidence(
            observation=self.observation(steps.observation),
            action=steps.action.clamp(-1, 1),
            reward=self.rewards(reward) if self.rewards else reward,
            next_observation=self.observation(steps.next_observation),
            change=self.changes(change) if self.changes else change,
        )

    def transitions(self, steps: Steps) -> Transitions:
        """Raw steps for a learner whose only features are the observation."""
        before, after = self.observation(steps.observation), self.observation(steps.next_observation)
        return Transitions(before, steps.action, steps.reward, after, steps.terminated)

    def raw_reward(self, reward_input: Tensor) -> Tensor:
        """The raw reward ``[...]`` for the reward ``[..., 1]`` of an ``Evidence``."""
        raw = reward_input / self.rewards.scale + self.rewards.shift if self.rewards else reward_input
        return raw.squeeze(-1)

    def raw_change(self, change: Tensor) -> Tensor:
        """The raw s′ - s for the change of an ``Evidence``."""
        return change / self.changes.scale + self.changes.shift if self.changes else change

    def reward(self, reward: Tensor) -> Tensor:
        """``reward [...]`` as a value should learn from it. No mean is taken off: that changes the task."""
        return (reward * self.returns.scale[0]).clamp(-_CLIP, _CLIP) if self.returns else reward
