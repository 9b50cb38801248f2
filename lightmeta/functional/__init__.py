"""Mathematics on tensors, without state."""

from lightmeta.functional.gaussians import Gaussian, tanh_gaussian_log_prob
from lightmeta.functional.images import random_shift
from lightmeta.functional.likelihood import estimate_log_likelihood, skewed_weights
from lightmeta.functional.paths import feasibility_cost, shortest_paths
from lightmeta.functional.quantiles import quantile_loss, risk_value
from lightmeta.functional.returns import (
    clipped_surrogate,
    discounted_sums,
    generalized_advantages,
    lambda_returns,
    td_target,
)
from lightmeta.functional.sequences import (
    episode_clock,
    episode_index,
    gather_steps,
    masked_mean,
)
from lightmeta.functional.simplex import dirichlet_kl
from lightmeta.functional.two_hot import symexp, symlog, two_hot_loss, two_hot_mean

__all__ = [
    "Gaussian",
    "clipped_surrogate",
    "dirichlet_kl",
    "discounted_sums",
    "episode_clock",
    "episode_index",
    "estimate_log_likelihood",
    "feasibility_cost",
    "gather_steps",
    "generalized_advantages",
    "lambda_returns",
    "masked_mean",
    "quantile_loss",
    "random_shift",
    "risk_value",
    "shortest_paths",
    "skewed_weights",
    "symexp",
    "symlog",
    "tanh_gaussian_log_prob",
    "td_target",
    "two_hot_loss",
    "two_hot_mean",
]
