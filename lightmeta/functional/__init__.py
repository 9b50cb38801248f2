"""Mathematics on tensors, without state."""

from lightmeta.functional.gaussians import Gaussian, tanh_gaussian_log_prob
from lightmeta.functional.images import random_shift
from lightmeta.functional.quantiles import midpoints, quantile_loss, risk_value
from lightmeta.functional.returns import (
    clipped_surrogate,
    discounted_sums,
    generalized_advantages,
    lambda_returns,
    td_target,
)
from lightmeta.functional.sequences import (
    clock_features,
    episode_clock,
    episode_index,
    gather_steps,
    masked_mean,
    spread_over,
    stratified_times,
    with_final,
)
from lightmeta.functional.simplex import dirichlet_kl, gamma_from_noise, gumbel_from_noise
from lightmeta.functional.two_hot import symexp, symlog, two_hot_loss, two_hot_mean

__all__ = [
    "Gaussian",
    "clipped_surrogate",
    "clock_features",
    "dirichlet_kl",
    "discounted_sums",
    "episode_clock",
    "episode_index",
    "gamma_from_noise",
    "gather_steps",
    "generalized_advantages",
    "gumbel_from_noise",
    "lambda_returns",
    "masked_mean",
    "midpoints",
    "quantile_loss",
    "random_shift",
    "risk_value",
    "spread_over",
    "stratified_times",
    "symexp",
    "symlog",
    "tanh_gaussian_log_prob",
    "td_target",
    "two_hot_loss",
    "two_hot_mean",
    "with_final",
]
