"""Rows of several one-hot choices side by side. ``groups`` is the length of each."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def one_hot_argmax(scores: Tensor) -> Tensor:
    """The one-hot row of the highest of ``scores [..., n]``."""
    return (torch.arange(scores.shape[-1], device=scores.device) == scores.argmax(-1, keepdim=True)).float()


def choose(logits: Tensor, *, deterministic: bool) -> Tensor:
    """The likeliest one-hot action, or a sample by the Gumbel-max trick."""
    return one_hot_argmax(logits if deterministic else logits - (-torch.rand_like(logits).log()).log())


def per_choice(function: Callable[[Tensor], Tensor], rows: Tensor, groups: Sequence[int]) -> Tensor:
    """Apply ``function``, which works along the last axis, to each group of ``rows [..., Σ groups]``."""
    if len(groups) == 1:
        return function(rows)
    # Neighbours of one length go through it together.
    runs = [(len(list(run)), length) for length, run in itertools.groupby(groups)]
    parts = rows.split([count * length for count, length in runs], -1)
    return torch.cat(
        [function(part.unflatten(-1, run)).flatten(-2) for part, run in zip(parts, runs, strict=True)], -1
    )


def combined(rows: Tensor, groups: Sequence[int]) -> Tensor:
    """Choices or masks ``[..., Σ groups]`` as one choice among their combinations, ``[..., Π groups]``."""
    first, *others = rows.split(list(groups), -1) if len(groups) > 1 else [rows]
    for other in others:
        first = (first.unsqueeze(-1) * other.unsqueeze(-2)).flatten(-2)
    return first


def separated(combination: Tensor, groups: Sequence[int]) -> Tensor:
    """The inverse of ``combined``, for one-hot rows."""
    if len(groups) == 1:
        return combination
    sizes = [(math.prod(groups[:index]), length, -1) for index, length in enumerate(groups)]
    return torch.cat([combination.unflatten(-1, size).sum((-3, -1)) for size in sizes], -1)


def as_action(scores: Tensor, groups: Sequence[int]) -> Tensor:
    """``scores [..., action_size]``, with the best of each of the choices at its end made one-hot."""
    if not groups:
        return scores
    numbers = scores.shape[-1] - sum(groups)
    chosen = per_choice(one_hot_argmax, scores[..., numbers:], groups)
    return torch.cat([scores[..., :numbers], chosen], -1) if numbers else chosen


def random_actions(uniform: Tensor, groups: Sequence[int], mask: Tensor | None = None) -> Tensor:
    """Uniform actions among those that ``mask`` allows, from ``uniform [..., action_size]`` on [0, 1)."""
    scores = 2 * uniform - 1
    return as_action(scores if mask is None else scores - 2 * (1 - mask), groups)


def within(action: Tensor, mask: Tensor, groups: Sequence[int]) -> Tensor:
    """``action [..., action_size]``, with the first allowed value in place of each that ``mask`` forbids."""
    return as_action(action - 2 * (1 - mask), groups)


def opened(mask: Tensor, groups: Sequence[int]) -> Tensor:
    """``mask [..., action_size]``, in which every number, and every value of an empty choice, is allowed."""
    numbers = mask.shape[-1] - sum(groups)
    choices = per_choice(lambda part: part + 1 - part.amax(-1, keepdim=True), mask[..., numbers:], groups)
    return torch.nn.functional.pad(choices, (numbers, 0), value=1.0)


def most_entropy(mask: Tensor, groups: Sequence[int]) -> Tensor:
    """The entropy ``[...]`` of uniform choices among those that ``mask [..., action_size]`` allows."""
    return per_choice(lambda part: part.sum(-1, keepdim=True).log(), mask[..., -sum(groups) :], groups).sum(
        -1
    )
