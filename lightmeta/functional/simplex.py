"""Distributions over shares and classes, sampled from standard normal noise."""

import torch
from torch import Tensor

from lightmeta.internals import gamma_gradient

# Each try of the gamma sampler succeeds at least 95 times in 100, so about 1 sample in 10,000 is inexact.
_TRIES = 3
GAMMA_NOISE = 2 * _TRIES + 1


def _uniform(noise: Tensor) -> Tensor:
    return (0.5 + 0.5 * (noise * 0.5**0.5).erf()).clamp(1e-6, 1 - 1e-6)


def gumbel_from_noise(noise: Tensor) -> Tensor:
    """Standard Gumbel numbers, one for each of ``noise``."""
    return -(-_uniform(noise).log()).log()


def gamma_from_noise(concentration: Tensor, noise: Tensor) -> Tensor:
    """Gamma(``concentration [..., n]``, 1) samples with gradients, from ``noise [..., GAMMA_NOISE·n]``.

    Marsaglia and Tsang's method gives Gamma(α + 1), which times u^(1/α) is Gamma(α).
    """
    boost, *tries = noise.chunk(GAMMA_NOISE, -1)
    shape = concentration.detach() + 1
    raised = mode = shape - 1 / 3
    for normal, other in zip(tries[::2], tries[1::2], strict=True):
        cube = (1 + normal * (9 * mode).rsqrt()).clamp(min=1e-6) ** 3
        accepted = _uniform(other).log() < normal.square() / 2 + mode * (1 - cube + cube.log())
        raised = torch.where(accepted, mode * cube, raised)
    if torch.is_grad_enabled() and concentration.requires_grad:
        # The implicit gradient: how the sample moves with α, at a fixed value of its distribution function.
        raised = raised + (concentration - concentration.detach()) * gamma_gradient(shape, raised)
    return (raised * (_uniform(boost).log() / concentration).exp()).clamp(min=1e-12)


def dirichlet_kl(ours: Tensor, theirs: Tensor) -> Tensor:
    """KL(Dir(ours) ‖ Dir(theirs)) in nats, ``[...]``, for concentrations ``[..., n]``."""
    total = ours.sum(-1, keepdim=True)
    each = theirs.lgamma() - ours.lgamma() + (ours - theirs) * (ours.digamma() - total.digamma())
    return total.squeeze(-1).lgamma() - theirs.sum(-1).lgamma() + each.sum(-1)
