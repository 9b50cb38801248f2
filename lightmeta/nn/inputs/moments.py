"""A running mean and spread that depend on neither the units nor a stray value."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

CLIP = 10.0
# This many rows of a batch show that their values are real.
WITNESSES = 3
# How far beyond those a row may lie, in multiples of their range.
MARGIN = 5.0


class RunningMoments(nn.Module):
    """The mean and variance of all rows so far. Without wild values, any split of them gives the same result.

    A value is wild if it lies far beyond both the earlier rows and the rest of its batch. It counts as if it
    lay at that fence, so it cannot flatten the others. A column that has never varied is read as 0: nothing
    can have been learned from it. Its first departure may be an event or a fault, so that sets ``scale`` only
    until the second, and stays out of the moments.

    Args:
        rare_events: Whether a far value that keeps coming back sets the scale, however seldom it comes. That
            suits what is predicted or earned, where its size matters. Otherwise it must fill a hundredth of
            a batch, as anything rarer is clipped anyway.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, size: int, *, rare_events: bool = False) -> None:
        super().__init__()
        self.rare_events = rare_events
        # float64, because a float32 count stops growing at 2²⁴.
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    @torch.no_grad()
    def update(self, rows: Tensor, sum_over_devices: Callable[[Tensor], Tensor]) -> Tensor:
        """Take in ``rows [n, size]``, together with those of the other ranks. Returns them as counted."""
        rows = rows.double()
        counted, held_out = self._fenced(rows) if len(rows) else (rows, rows)
        earlier = self.scale.masked_fill(self.count == 0, 0)
        self._add(counted, sum_over_devices)
        doubtful = sum_over_devices(held_out.square().sum(0)) / self.count
        for_now = torch.where(doubtful > 0, _scale_of(doubtful), earlier)
        self.scale.copy_(torch.where(self.variance > 0, _scale_of(self.variance), for_now))
        return counted

    def _add(self, rows: Tensor, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        sums = sum_over_devices(torch.cat([rows.new_full((1,), len(rows)), (rows - self.mean).sum(0)]))
        count = self.count + sums[0]
        step = sums[1:] / count.clamp(min=1)
        self.mean.add_(step)
        # About the new mean, so that an offset cancels no digits and a constant's variance is exactly 0.
        squares = sum_over_devices((rows - self.mean).square().sum(0))
        squares += self.count * (self.variance + step.square())
        self.variance.copy_(torch.where(count > 0, squares / count, self.variance))
        self.count.copy_(count)
        self.shift.copy_(self.mean)

    def _fenced(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows as they count, and the departures from a constant that do not count yet."""
        # At √count deviations, each return of a far value doubles the variance, until it counts in full.
        deviations = self.count.sqrt().clamp(min=CLIP) if self.rare_events else CLIP
        reach = torch.where(self.count > 0, deviations * self.variance.sqrt(), -math.inf)
        low, high = self.mean - reach, self.mean + reach
        witnesses = WITNESSES if self.rare_events else max(WITNESSES, math.ceil(len(rows) / CLIP**2))
        if len(rows) >= 2 * witnesses:
            least, most = (rows.topk(witnesses, 0, largest=side).values[-1] for side in (False, True))
            margin = MARGIN * (most - least)
            low, high = low.minimum(least - margin), high.maximum(most + margin)
        rows = torch.where(low < high, rows.clamp(low, high), rows)

        # Where all else is constant, only another departure can show that one is wild.
        constant, departures = (low == high) & (self.count + len(rows) >= WITNESSES), rows - low
        again = (self.count > 0) & (self.scale > 0)
        nearest = departures.abs().masked_fill(departures == 0, math.inf).amin(0)
        margin = torch.where(again, MARGIN * nearest.minimum(self.count.sqrt() * self.spread), 0)
        counted = torch.where(constant, rows.clamp(low - margin, high + margin), rows)
        return counted, torch.where(constant & ~again, departures, 0)

    def forward(self, values: Tensor) -> Tensor:
        """Standardise ``[..., size]``, and clip at ten standard deviations."""
        return ((values - self.shift) * self.scale).clamp(-CLIP, CLIP)

    @property
    def spread(self) -> Tensor:
        """The standard deviation that ``forward`` divides by."""
        return self.scale.reciprocal().masked_fill(self.scale == 0, 0)

    def inverse(self, standardised: Tensor) -> Tensor:
        return standardised * self.spread + self.shift


def _scale_of(variance: Tensor) -> Tensor:
    return variance.rsqrt().clamp(max=torch.finfo(torch.float32).max).float()
