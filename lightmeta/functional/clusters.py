"""Grouping rows, without any random draw, so that every device finds the same groups."""

import torch
from torch import Tensor


def spread_out(rows: Tensor, count: int) -> Tensor:
    """The indices of ``count`` of ``rows [n, size]``, each the furthest from those before it."""
    distances = torch.cdist(rows, rows)
    chosen, nearest = [torch.zeros(1, dtype=torch.long, device=rows.device)], distances[:1]
    for _ in range(count - 1):
        chosen.append(nearest.argmax(1))
        nearest = torch.minimum(nearest, distances[chosen[-1]])
    return torch.cat(chosen)


def whiten(rows: Tensor) -> Tensor:
    """``rows [n, size]`` on their principal axes, each of unit variance: √n·XV/s for centred X = UsVᵀ.

    An axis with under a tenth of the widest one's spread stays narrower, or its noise would count as much.
    """
    centred = rows - rows.mean(0)
    _, spread, axes = torch.linalg.svd(centred, full_matrices=False)
    return len(rows) ** 0.5 * centred @ axes.T / spread.clamp(min=1e-12).maximum(spread[0] / 10)


def mixture_of_trajectories(points: Tensor, centres: Tensor, rounds: int = 20) -> Tensor:
    """EM for round Gaussians of one variance, where all points of a trajectory come from one of them.

    Args:
        points: ``[trajectories, points, size]``.
        centres: ``[components, size]``, where the components start.

    Returns:
        The log-probability of each trajectory's label, ``[trajectories, components]``.
    """
    means, (_, length, size) = points.mean(1), points.shape
    scatter = points.var(1, correction=0).sum(-1).mean()
    log_share = torch.zeros_like(centres[:, 0])
    distances = torch.cdist(means, centres).square()
    variance = (scatter + distances.amin(1).mean()) / size
    for _ in range(rounds):
        log_label = (log_share - length * distances / (2 * variance.clamp(min=1e-8))).log_softmax(1)
        label = log_label.exp()
        # The small weight keeps a component without members where it was.
        centres = (label.T @ means + 1e-3 * centres) / (label.sum(0) + 1e-3).unsqueeze(1)
        log_share, distances = (label.sum(0) + 1).log(), torch.cdist(means, centres).square()
        variance = (scatter + (label * distances).sum(1).mean()) / size
    return log_label
