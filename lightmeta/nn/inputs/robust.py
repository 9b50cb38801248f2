"""Scales that follow what the agent meets now, and that its early flailing cannot flatten.

A random start may spin a joint a thousand times further than the error that is left at a set point. Under a
mean and a deviation of all steps, the networks could then not tell that error from none.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightmeta.functional.two_hot import symexp, symlog
from lightmeta.nn.inputs.moments import CLIP, RunningMoments
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.inputs.return_scale import RewardScale
from lightmeta.spec import Spec, Steps

# Inputs are nearly linear up to so many units, and logarithmic beyond.
KNEE = 2.0
# From this knee on they are linear throughout, as those of format 2 were.
NO_KNEE = 1e9
# A unit is at least the deviation of all steps over this.
MOST_GAIN = 100.0
# The size of typical values.
VALUE_SIZE = 10.0
# A scaled reward beyond this is squeezed.
MOST_REWARD = 20 * VALUE_SIZE
# A fit counts like so many times the steps that came since the last, so that early ones fade.
FORGETTING = 3.0


class Readings(NamedTuple):
    """Raw steps without pixels: ``observation`` and ``change [n, size]``, and the others ``[n]``.

    ``ending`` is as ``Steps.ending`` gives it.
    """

    observation: Tensor
    change: Tensor
    reward: Tensor
    ending: Tensor


class SquashedMoments(RunningMoments):
    """z = k·symlog((x - m) / (k·s)), with the m and s under which z has mean 0 and variance 1.

    A reading that mostly rests at one value, as a contact force does, has less: twice the share of steps
    in which it does not. At 1, many such readings would drown the others in their spikes.
    """

    centre: Tensor
    gain: Tensor
    knee: Tensor

    def __init__(self, size: int, *, rare_events: bool = False) -> None:
        super().__init__(size, rare_events=rare_events)
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))
        self.register_buffer("knee", torch.tensor(KNEE))

    def refit(self, rows: Tensor, rate: float, *, rests: bool = True) -> None:
        """Move m and 1/s the share ``rate`` of the way to those of ``rows [n, size]``, by Newton's method."""
        is_new = (self.gain == 0) | (rate == 1)
        centre, gain = self.shift.where(is_new, self.centre), self.scale.where(is_new, self.gain)
        moving = (rows != rows.median(0).values).double().mean(0)
        variance = (2 * moving).clamp(max=1) if rests else torch.ones_like(moving)
        for _ in range(8 if rate == 1 else 2):
            linear = (rows.double() - centre) * gain
            squashed, slope = self.knee * symlog(linear / self.knee), 1 / (1 + linear.abs() / self.knee)
            centre = centre + torch.where(gain > 0, squashed.mean(0) / (slope.mean(0) * gain), 0)
            excess = (squashed.square().mean(0) - variance) / (2 * (squashed * linear * slope).mean(0) + 1e-6)
            excess = excess * (variance > 0)
            gain = torch.minimum(gain * (-excess.clamp(-1, 1)).exp(), MOST_GAIN * self.scale.double())
        share = torch.where(is_new, 1.0, rate)
        self.centre.lerp_(centre.float(), share)
        self.gain.copy_((self.gain ** (1 - share) * gain**share).clamp(max=torch.finfo(torch.float32).max))

    def forward(self, values: Tensor) -> Tensor:
        linear = (values - self.centre) * self.gain
        # ONNX has no log1p, and would round all that lies far below the knee to 0.
        return torch.where(self.knee < NO_KNEE, self.knee * symlog(linear / self.knee), linear).clamp(
            -CLIP, CLIP
        )

    def inverse(self, standardised: Tensor) -> Tensor:
        unit = self.gain.reciprocal().masked_fill(self.gain == 0, 0)
        return self.knee * symexp(standardised / self.knee) * unit + self.centre


class ValueScale(RewardScale):
    """Centres values on their mean, and gives typical ones the size 10.

    Every value falls by the same offset / (1 - γ), so the task stays the same. For that, a step that ends
    a trial pays at once what the later ones would have lost.
    """

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("scale", torch.ones(1))
        self.rewards = RunningMoments(1, rare_events=True)

    def take_in(self, trials: Steps, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        self.rewards.update(trials.reward[trials.valid.bool()].unsqueeze(-1), sum_over_devices)

    def refit(self, reward: Tensor, ending: Tensor, discount: Tensor, rate: float) -> None:
        """Move the share ``rate`` of the way to the scale of ``[n]`` steps."""
        # A wild reward is fenced. One that the moments have counted in full lies within this reach.
        mean, reach = self.rewards.mean, self.rewards.count.sqrt().clamp(min=CLIP) * self.rewards.spread
        reward = reward.double().clamp(mean - reach, mean + reach)
        stops = 1 - discount * (1 - ending.double())
        steps = 1 / stops.mean().clamp(min=1e-4)
        mean_value = reward.mean() * steps
        self.offset.lerp_((mean_value * (1 - discount)).float(), rate)
        centred = reward - mean_value * stops
        # The second keeps a rare reward from being squeezed.
        unit = torch.maximum(centred.abs().mean() * steps, centred.square().mean().sqrt()) / VALUE_SIZE
        # Where all rewards are equal, what is left of them is rounding.
        moves = unit > 1e-6 * mean_value.abs()
        self.scale.copy_(torch.where(moves, self.scale ** (1 - rate) * unit**-rate, self.scale))

    def centred(self, reward: Tensor, ending: Tensor, discount: Tensor) -> Tensor:
        """``reward [...]``, scaled, for steps that give up the share ``ending [...]`` of what follows."""
        forgone = ending * (discount / (1 - discount).clamp(min=1e-6))
        scaled = ((reward - self.offset * (1 + forgone)) * self.scale[0]).clamp(-(CLIP**12), CLIP**12)
        near = scaled.clamp(-MOST_REWARD, MOST_REWARD)
        return near + symlog(scaled - near)


class RobustNormalizer(Normalizer):
    """A ``Normalizer`` whose scales are those of the ``Readings`` that ``refit`` has lately been given."""

    moments = SquashedMoments
    steps: Tensor
    fresh_steps: Tensor

    def __init__(self, spec: Spec, *, inputs: bool, returns: bool, discount: float) -> None:
        super().__init__(spec, inputs=inputs, returns=False, discount=discount)
        self.returns = ValueScale() if returns else None
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.register_buffer("fresh_steps", torch.zeros_like(self.steps), persistent=False)

    def count(self, new_steps: int) -> None:
        self.steps += new_steps
        self.fresh_steps.fill_(new_steps)

    @property
    def rate(self) -> float:
        """The share of the way that scales move, after the steps that were last counted."""
        return min(1.0, FORGETTING * int(self.fresh_steps) / max(1, int(self.steps)))

    def refit(self, readings: Readings, discount: Tensor) -> None:
        columns = readings.observation, readings.change, readings.reward.unsqueeze(-1)
        for moments, rows in zip((self.observations, self.changes, self.rewards), columns, strict=True):
            if isinstance(moments, SquashedMoments):
                moments.refit(rows, self.rate, rests=moments is not self.rewards)
        if isinstance(self.returns, ValueScale):
            self.returns.refit(readings.reward, readings.ending, discount, self.rate)

    def centred_reward(self, reward: Tensor, ending: Tensor, discount: Tensor) -> Tensor:
        """``reward [...]`` as a value should learn from it."""
        returns = self.returns
        return returns.centred(reward, ending, discount) if isinstance(returns, ValueScale) else reward
