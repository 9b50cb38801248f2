"""Estimates of a latent-variable model's density, and weights that flatten it."""

import math
from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor

from lightmeta.functional.gaussians import Gaussian
from lightmeta.settings import checks

Estimator = Literal["importance", "elbo", "self_normalized", "prior", "biased"]
ESTIMATORS = get_args(Estimator)


def estimate_log_likelihood(
    log_prob: Callable[[Tensor], Tensor],
    posterior: Gaussian,
    samples: int,
    estimator: Estimator = "importance",
) -> Tensor:
    """log p(x) ``[...]``, under the prior N(0, I). No likelihood is exponentiated, so images stay finite.

    Args:
        log_prob: Gives log p(x|z) ``[samples, ...]`` for z ``[samples, ..., latent_size]``.
        posterior: q(z|x).
        estimator: ``importance`` is a lower bound in expectation that tightens with ``samples``, and ``elbo``
            one that does not. ``self_normalized`` is consistent, but no bound. ``prior`` draws z from the
            prior, and is very noisy. ``biased`` leaves out the weights, is too high, and only ranks.
    """
    checks.one_of(ESTIMATORS, estimator=estimator)
    checks.positive(samples=samples)
    prior = Gaussian(torch.zeros_like(posterior.mean), torch.ones_like(posterior.mean))
    noise = torch.randn(samples, *posterior.mean.shape, device=posterior.mean.device)
    z = noise if estimator == "prior" else posterior.sample(noise)
    if estimator in ("prior", "biased"):
        return log_prob(z).logsumexp(0) - math.log(samples)
    log_weight = prior.log_prob(z) - posterior.log_prob(z)
    weighted = log_prob(z) + log_weight
    if estimator == "elbo":
        return weighted.mean(0)
    return weighted.logsumexp(0) - (
        math.log(samples) if estimator == "importance" else log_weight.logsumexp(0)
    )


def neighbour_counts(codes: Tensor, radius: float) -> Tensor:
    """How many of ``codes [n, size]`` lie within ``radius`` of each, itself included. ``[n]``."""
    near = torch.cdist(codes.float(), codes.float()) <= radius
    # Rounding can put a code at some distance from itself.
    return near.fill_diagonal_(True).sum(1)


def skewed_weights(log_density: Tensor, skew: float) -> Tensor:
    """softmax(α log p̂) over ``[samples]``. Samples of p that are redrawn by these follow p^(1 + α)."""
    return (skew * log_density).softmax(0)


def draw_by_weight(weights: Tensor, uniform: Tensor) -> Tensor:
    """Indices into ``weights [n]``, which sum to 1, for ``uniform [...]`` numbers on [0, 1]."""
    return torch.searchsorted(weights.cumsum(0), uniform.contiguous()).clamp(max=len(weights) - 1)
