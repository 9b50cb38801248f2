"""Lagrange multipliers under PID control (Stooke et al., 2020)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

# The gains. The integral's is for each factor e in the run's steps, so it needs no budget.
PROPORTIONAL, INTEGRAL, DERIVATIVE = 2.0, 10.0, 0.5
# The integral's first value and its bounds, which keep it from winding up.
FIRST, LEAST, MOST = -1.0, -3.5, 1000.0
# The integral's most gain for each update of the policy, which it would else outrun early in a short run.
PER_UPDATE = 0.05
# A measurement rests on about this share of the run's latest steps.
WINDOW = 0.06
# Aimed at a limit, half of all runs would break it. So it aims a standard error lower, and this share of
# the episodes' deviation.
MARGIN = 0.15
# Of a step's deviation. Less than that above a limit of 0 is nearly kept.
SLACK = 0.1


class Multipliers(nn.Module):
    """One λ for each of the ``limits``, which rises while episodes cost more and falls while they cost less.

    λ = softplus(I + K_P·e + K_D·max(0, Δe)). The error e lies in [-1, 1], so the gains suit any unit.
    """

    limits: Tensor
    moments: Tensor
    integral: Tensor
    error: Tensor
    values: Tensor
    measured_at: Tensor

    def __init__(self, limits: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("limits", torch.tensor(limits, dtype=torch.float64), persistent=False)
        # The fading count of episodes, the sum of their costs, and that of the squares.
        self.register_buffer("moments", self.limits.new_zeros(3, len(limits)))
        self.register_buffer("integral", torch.full_like(self.limits, FIRST))
        self.register_buffer("error", torch.zeros_like(self.limits))
        self.register_buffer("values", softplus(self.integral).float())
        self.register_buffer("measured_at", torch.zeros((), dtype=torch.long))

    def update(
        self, moments: Tensor, step_spread: Tensor, env_steps: int, fall: float, updates_per_step: float
    ) -> None:
        """Take in the ``moments [3, limits]`` of new episodes. A step's cost varies by ``step_spread``.

        A negative error counts only by the share ``fall``.
        """
        before = int(self.measured_at)
        elapsed = math.log(env_steps / before) if 0 < before <= env_steps else 0.0
        self.measured_at.fill_(env_steps)
        self.moments.mul_(math.exp(-elapsed / WINDOW) if elapsed else 0).add_(moments)
        mean, square = self.moments[1:] / self.moments[0]
        spread = (square - mean.square()).clamp(min=0).sqrt()
        excess = mean + (MARGIN + self.moments[0].rsqrt()) * spread - self.limits
        unit = torch.minimum(self.limits.abs(), 2 * spread) + SLACK * step_spread
        error = (excess / (excess.abs() + unit)).nan_to_num()
        # A gross error, which chance does not make, moves a large integral by factors.
        haste, error = 1 + self.integral.clamp(min=0) * error**8, error.maximum(fall * error)
        gain = min(INTEGRAL * elapsed, PER_UPDATE * updates_per_step * max(env_steps - before, 0), 1)
        self.integral.add_(gain * haste * error).clamp_(LEAST, MOST)
        rise = (error - self.error).clamp(min=0)
        self.values.copy_(softplus(self.integral + PROPORTIONAL * error + DERIVATIVE * rise))
        self.error.copy_(error)
