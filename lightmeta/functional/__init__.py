"""Mathematics on tensors, without state."""

from lightmeta.functional.gaussians import Gaussian
from lightmeta.functional.returns import td_target
from lightmeta.functional.sequences import masked_mean

__all__ = ["Gaussian", "masked_mean", "td_target"]
