"""DreamerV3's way of predicting numbers of unknown scale."""

import torch
from torch import Tensor


def symlog(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    return values.sign() * values.abs().expm1()


def symlog_bins(count: int, limit: float) -> Tensor:
    """An odd ``count`` of values, exactly symmetric, and evenly spaced on [-limit, limit] after symlog."""
    upper = symexp(torch.linspace(0, limit, count // 2 + 1))
    return torch.cat([-upper[1:].flip(0), upper])


def two_hot_loss(logits: Tensor, target: Tensor, bins: Tensor) -> Tensor:
    """The cross-entropy ``[...]`` of ``logits [..., bins]`` with ``target [...]``, split over two bins."""
    above = torch.bucketize(target.contiguous(), bins).clamp(1, len(bins) - 1)
    share = ((target - bins[above - 1]) / (bins[above] - bins[above - 1])).clamp(0, 1)
    lower, upper = logits.log_softmax(-1).gather(-1, torch.stack([above - 1, above], -1)).unbind(-1)
    return -((1 - share) * lower + share * upper)


def two_hot_mean(logits: Tensor, bins: Tensor) -> Tensor:
    """The prediction ``[...]``. Mirrored bins are subtracted first, or their rounding would swamp the sum."""
    probabilities, half = logits.softmax(-1), len(bins) // 2
    return ((probabilities[..., half + 1 :] - probabilities[..., :half].flip(-1)) * bins[half + 1 :]).sum(-1)
