"""Bookkeeping on padded trials, ``[trials, time, ...]``."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of ``values`` where ``mask``, of the same shape, is 1. It is 0 if there are none."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def episode_index(episode_start: Tensor) -> Tensor:
    """Which episode of its trial each step belongs to, from 0; ``[..., time]`` integers."""
    return episode_start.long().cumsum(-1) - 1


def episode_clock(episode_start: Tensor) -> Tensor:
    """How many steps of its episode came before each step; ``[..., time]`` integers."""
    time = torch.arange(episode_start.shape[-1], device=episode_start.device)
    return time - (time * episode_start.long()).cummax(-1).values


def steps_around(start: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """How many steps come before each and after it, within stretches that begin where ``start`` is 1."""
    continues = pad((valid * (1 - start))[:, 1:], (0, 1))
    return episode_clock(start), episode_clock(1 - continues.flip(1)).flip(1)


def widened(column: Tensor, width: int) -> Tensor:
    """``column [trials, time, ...]``, padded with zeros to at least ``width`` steps."""
    spare = width - column.shape[1]
    return pad(column, (0, 0) * (column.ndim - 2) + (0, spare)) if spare > 0 else column


def gather_steps(sequence: Tensor, time: Tensor) -> Tensor:
    """Pick steps ``time [trials, n]`` from ``sequence [trials, time, ...]``, giving ``[trials, n, ...]``."""
    return sequence[torch.arange(len(time), device=time.device).unsqueeze(1), time]


def stratified_times(length: Tensor, longest: int, samples: int | None) -> tuple[Tensor, Tensor]:
    """Times below each ``length [...]``, and weights under which they give an unbiased sum over all of them.

    Both are ``[..., n]``, where n is ``samples``, or ``longest`` if that is fewer. Times are spread evenly.
    """
    length, count = length.unsqueeze(-1), min(samples or longest, longest)
    slot = torch.arange(count, device=length.device)
    stride = (length / count).clamp(min=1)
    time = slot.expand(*length.shape[:-1], -1)
    if count < longest:
        time = ((slot + torch.rand(time.shape, device=length.device)) * stride).long().where(stride > 1, time)
    return torch.minimum(time, (length - 1).clamp(min=0)), stride * (slot < length)


def spread_over(mask: Tensor, count: int) -> Tensor:
    """``[..., count]`` random places along the last axis, spread evenly over those where ``mask`` is 1."""
    ends = mask.cumsum(-1)
    slots = torch.arange(count, device=mask.device) + torch.rand(*mask.shape[:-1], count, device=mask.device)
    total = ends[..., -1:]
    return torch.searchsorted(ends, torch.minimum((slots * total / count).floor(), total - 1), right=True)


def clock_features(clock: Tensor, episode_steps: int, open_ended: bool = False) -> Tensor:
    """For ``clock [...]`` steps into an episode: the time on [-1, 1] and a start flag, ``[..., 2]``.

    ``open_ended`` episodes may be far shorter than their cap, so their time is logarithmic.
    """
    share = (1 + clock).log() / math.log1p(episode_steps) if open_ended else clock / episode_steps
    return torch.stack([2 * share.clamp(max=1) - 1, (clock == 0).float()], -1)


def with_final(before: Tensor, after: Tensor, valid: Tensor) -> Tensor:
    """What held ``before`` each valid step and ``after`` the last: ``[trials, time + 1, size]``."""
    return torch.where(
        pad(valid, (0, 1)).bool().unsqueeze(-1), pad(before, (0, 0, 0, 1)), pad(after, (0, 0, 1, 0))
    )
