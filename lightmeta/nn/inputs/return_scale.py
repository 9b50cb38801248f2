"""Puts rewards of any unit and offset on the scale that values learn from."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightmeta.functional.returns import discounted_sums
from lightmeta.nn.inputs.moments import CLIP, RunningMoments
from lightmeta.spec import Steps

# The mean reward stays within this many of its deviations from 0, and within this many units once scaled.
MOST_OFFSET = 5.0


class RewardScale(nn.Module):
    """Takes an ``offset`` off each reward, and multiplies it by ``scale [1]``."""

    offset: Tensor
    scale: Tensor

    def take_in(self, trials: Steps, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        """Take in the valid steps of ``trials [trials, time]``."""

    def forward(self, values: Tensor) -> Tensor:
        """Scale rewards ``[...]``. Those beyond ten units are squeezed, and so keep their order."""
        scaled = ((values - self.offset) * self.scale[0]).clamp(-(CLIP**6), CLIP**6)
        near = scaled.clamp(-CLIP, CLIP)
        return near + (scaled - near).asinh()

    def inverse(self, standardised: Tensor) -> Tensor:
        return standardised / self.scale[0] + self.offset


class ReturnScale(RewardScale, RunningMoments):
    """The moments of the discounted return, whose ``scale`` multiplies rewards.

    Attributes:
        offset: What is first taken off each reward. It is 0 unless rewards lie far from 0 and all episodes
            have been equally long: otherwise it pays for surviving or for ending, and is part of the task.
    """

    def __init__(self, discount: float, episode_steps: int) -> None:
        RunningMoments.__init__(self, 1)
        self.discount, self.episode_steps = discount, episode_steps
        self.rewards, self.lengths = RunningMoments(1, rare_events=True), RunningMoments(1)
        self.register_buffer("offset", torch.zeros(()))

    @torch.no_grad()
    def take_in(self, trials: Steps, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        valid = trials.valid.bool()
        # Values go on beyond a truncation, so it is no early end.
        lengths = torch.where(trials.terminated.bool(), _so_far(trials, trials.valid, 1), self.episode_steps)
        ends = valid & (trials.terminated + trials.truncated).bool()
        self.lengths.update(lengths[ends].unsqueeze(-1), sum_over_devices)

        # A wild reward is fenced here, before it spreads over the rest of its episode's returns.
        rewards = self.rewards.update(trials.reward[valid].unsqueeze(-1), sum_over_devices)
        mean, near = self.rewards.mean[0], MOST_OFFSET * self.rewards.variance[0].sqrt()
        harmless = (self.lengths.scale[0] == 0) & (near > 0)
        self.offset.copy_(torch.where(harmless, mean - mean.clamp(-near, near), 0))

        counted = rewards.new_zeros(valid.shape)
        counted[valid] = rewards[:, 0] - self.offset
        self._add(_so_far(trials, counted, self.discount)[valid].unsqueeze(-1), sum_over_devices)
        # In very short episodes, the returns can spread far less than a reward is large.
        unit = self.variance.sqrt().maximum((mean - self.offset).abs() / MOST_OFFSET)
        unit = torch.where(unit > 0, unit, self.rewards.spread)
        self.scale.copy_(torch.where(unit > 0, 1 / unit, 1))


def _so_far(trials: Steps, values: Tensor, discount: float) -> Tensor:
    """G ← value + discount · G, which runs forwards in time and restarts with each episode."""
    carried = discount * (1 - trials.episode_start)
    return discounted_sums(values.flip(-1), carried.flip(-1)).flip(-1)
