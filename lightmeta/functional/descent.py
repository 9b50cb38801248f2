"""Many small minimisations at once, each within bounds. They work under ``no_grad`` and in inference mode."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Objective = Callable[[Tensor], Tensor]
"""Maps ``[..., n]`` to ``[...]``. Each value depends on its own row alone."""

HISTORY, HALVINGS, SUFFICIENT_DECREASE = 6, 10, 1e-4


class _Curvature(NamedTuple):
    move: Tensor
    gradient_change: Tensor


def _value_and_gradient(objective: Objective, point: Tensor) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        point = point.clone().requires_grad_()
        value = objective(point)
        # Not backward(), which would leave gradients on a model's weights.
        return value.detach(), torch.autograd.grad(value.sum(), point)[0]


def adam_descent(
    objective: Objective, start: Tensor, low: Tensor, high: Tensor, steps: int, rate: float
) -> Tensor:
    """Projected Adam. The rate falls linearly, so that the last steps settle."""
    point, mean, square = start, torch.zeros_like(start), torch.zeros_like(start)
    for step in range(1, steps + 1):
        _, gradient = _value_and_gradient(objective, point)
        mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient.square(), 0.01)
        direction = mean / (1 - 0.9**step) / ((square / (1 - 0.99**step)).sqrt() + 1e-8)
        point = (point - rate * (1 - (step - 1) / steps) * direction).clamp(low, high)
    return point


def lbfgs_descent(objective: Objective, start: Tensor, low: Tensor, high: Tensor, steps: int) -> Tensor:
    """Projected L-BFGS. Each row has its own curvature and step length, so rows do not affect each other."""
    point, history = start, list[_Curvature]()
    value, gradient = _value_and_gradient(objective, point)
    for _ in range(steps):
        free = ~((point <= low) & (gradient > 0) | (point >= high) & (gradient < 0))
        direction = _inverse_hessian_times(gradient * free, history, free)
        following, settled = point, torch.zeros_like(value, dtype=torch.bool)
        for halving in range(HALVINGS):
            tried = (point - direction / 2**halving).clamp(low, high)
            promised = _dot(gradient, tried - point).squeeze(-1).clamp(max=0)
            better = ~settled & (objective(tried) <= value + SUFFICIENT_DECREASE * promised)
            following, settled = tried.where(better.unsqueeze(-1), following), settled | better
            if settled.all():
                break
        if not history and torch.equal(following, point):
            break
        value, new_gradient = _value_and_gradient(objective, following)
        # A row that found no step forgets its curvature, and tries the plain gradient next.
        history = [
            _Curvature(move * settled.unsqueeze(-1), change) for move, change in history[1 - HISTORY :]
        ]
        history.append(_Curvature(following - point, new_gradient - gradient))
        point, gradient = following, new_gradient
    return point


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _inverse_hessian_times(gradient: Tensor, history: list[_Curvature], free: Tensor) -> Tensor:
    """The two-loop recursion, over the ``free`` variables. Pairs without positive curvature are skipped."""
    scale, pairs = 1 / gradient.norm(dim=-1, keepdim=True).clamp(min=1), []
    for move, change in ((move * free, change * free) for move, change in history):
        curvature = _dot(move, change)
        usable = curvature > 1e-12
        scale = (curvature / _dot(change, change)).where(usable, scale)
        pairs.append((move, change, curvature.reciprocal().where(usable, 0)))
    shares = []
    for move, change, weight in reversed(pairs):
        shares.append(weight * _dot(move, gradient))
        gradient = gradient - shares[-1] * change
    direction = scale * gradient
    for (move, change, weight), share in zip(pairs, reversed(shares), strict=True):
        direction = direction + move * (share - weight * _dot(change, direction))
    return direction
