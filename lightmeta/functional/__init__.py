"""Mathematics on tensors, without state."""

from lightmeta.functional.gaussians import Gaussian, product_of_gaussians, tanh_gaussian_log_prob
from lightmeta.functional.returns import clipped_surrogate, discounted_sums, generalized_advantages, td_target
from lightmeta.functional.sequences import (
    episode_clock,
    episode_index,
    gather_steps,
    masked_mean,
    stratified_times,
)

__all__ = [
    "Gaussian",
    "clipped_surrogate",
    "discounted_sums",
    "episode_clock",
    "episode_index",
    "gather_steps",
    "generalized_advantages",
    "masked_mean",
    "product_of_gaussians",
    "stratified_times",
    "tanh_gaussian_log_prob",
    "td_target",
]
