"""Diagonal Gaussians. Unlike ``torch.distributions``, nothing here reads a value on the host."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian(NamedTuple):
    """A diagonal Gaussian over the last axis; ``mean`` and ``variance`` are ``[..., size]``."""

    mean: Tensor
    variance: Tensor

    def sample(self, noise: Tensor | None = None) -> Tensor:
        """A reparameterised sample, from the given standard normal ``noise`` or from a fresh draw."""
        return self.mean + self.variance.sqrt() * (torch.randn_like(self.mean) if noise is None else noise)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density ``[...]`` of ``value``."""
        squared = (value - self.mean).square() / self.variance
        return (-0.5 * (squared + self.variance.log()) - _HALF_LOG_2PI).sum(-1)

    def entropy(self) -> Tensor:
        return (0.5 * self.variance.log() + 0.5 + _HALF_LOG_2PI).sum(-1)

    def kl(self, other: Gaussian | None = None) -> Tensor:
        """KL(self ‖ other) in nats, ``[...]``. ``other`` is N(0, I) by default."""
        if other is None:
            ratio, distance = self.variance, self.mean.square()
        else:
            ratio = self.variance / other.variance
            distance = (self.mean - other.mean).square() / other.variance
        return 0.5 * (ratio + distance - 1 - ratio.log()).sum(-1)


def from_precision(precision: Tensor, weighted_mean: Tensor) -> Gaussian:
    """A Gaussian from Σ 1/v and Σ μ/v. Without any factor it is the prior, N(0, I)."""
    variance = 1 / torch.where(precision > 0, precision, 1.0)
    return Gaussian(variance * weighted_mean, variance)


def tanh_gaussian_log_prob(pre_tanh: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density ``[...]`` of tanh(u), for ``pre_tanh`` u = μ + σ·noise, each ``[..., size]``."""
    # log(1 - tanh²u), in a form that stays finite where tanh saturates.
    log_slope = 2 * (math.log(2) - pre_tanh - softplus(-2 * pre_tanh))
    return (-0.5 * noise.square() - _HALF_LOG_2PI - log_std - log_slope).sum(-1)
