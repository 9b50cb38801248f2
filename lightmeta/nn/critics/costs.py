"""The values of costs, which are often nearly 0 and must then be so exactly."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lightmeta.nn.critics.q import QCritic
from lightmeta.nn.inputs.robust import MOST_REWARD, VALUE_SIZE


class CostScale(nn.Module):
    """Counts each of the costs from its least, and gives typical values the size 10.

    Every value falls by the same floor / (1 - γ), as in ``ValueScale``, so the best policy stays the same.

    Args:
        allowed: What a step may cost on average. A typical cost counts as no less.

    Attributes:
        spread: The standard deviation of a step's cost.
    """

    allowed: Tensor
    floor: Tensor
    gain: Tensor
    spread: Tensor

    def __init__(self, allowed: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("allowed", torch.tensor(allowed), persistent=False)
        self.register_buffer("floor", torch.full((len(allowed),), math.inf))
        self.register_buffer("gain", torch.zeros(len(allowed)))
        self.register_buffer("spread", torch.zeros(len(allowed)))

    def refit(self, cost: Tensor, ending: Tensor, discount: Tensor, rate: float) -> None:
        """Move the share ``rate`` of the way to the scale of ``cost [n, limits]`` and ``ending [n]``."""
        # Where episodes can end, ending is what costs least.
        least = cost.amin(0).clamp(max=0) if ending.any() else cost.amin(0)
        self.floor.clamp_(max=least)
        steps = 1 / (1 - discount * (1 - ending.mean())).clamp(min=1e-4)
        above = cost.double() - self.floor
        typical = above.mean(0).maximum(self.allowed - self.floor)
        # The size of a rare cost when it comes. By its mean, it would grow ever dearer as it grew rarer.
        event = (above.square().mean(0) / above.mean(0)).nan_to_num()
        unit = torch.maximum(typical * steps, event).float() / VALUE_SIZE
        moved = torch.where(self.gain > 0, self.gain ** (1 - rate) * unit**-rate, 1 / unit)
        self.gain.copy_(moved.where(event > 0, self.gain))
        self.spread.lerp_(cost.std(0, correction=0), rate)

    def forward(self, cost: Tensor, ending: Tensor, discount: Tensor) -> Tensor:
        """``cost [..., limits]``, scaled, for steps that give up the share ``ending [...]`` of the rest."""
        forgone = (ending * discount / (1 - discount).clamp(min=1e-6)).unsqueeze(-1)
        return ((cost - self.floor * (1 + forgone)) * self.gain).clamp(0, MOST_REWARD)


class CostCritic(QCritic):
    """A member for each limit, whose value is a softplus and is fitted by Poisson regression.

    Where nothing threatens, the value is then flat. That of least squares would have a slope of noise, which
    a large λ would make the policy follow.
    """

    def forward(self, features: Tensor, actions: Tensor | None) -> Tensor:
        return softplus(super().forward(features, actions).float())

    def loss(self, features: Tensor, action: Tensor, target: Tensor, mass: Tensor) -> Tensor:
        """Σ_i mean (Q_i - y_i - y_i·log(Q_i / y_i)), for ``target`` y and ``mass [..., limits]``."""
        value = self(features, action.unsqueeze(-2))[..., 0].movedim(0, -1) + 1e-12
        return (mass * (value - target - target * (value / (target + 1e-12)).log())).sum(-1).mean()
