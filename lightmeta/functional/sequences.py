"""Bookkeeping on padded trials, ``[trials, time, ...]``."""

import torch
from torch import Tensor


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


def gather_steps(sequence: Tensor, time: Tensor) -> Tensor:
    """Pick steps ``time [trials, n]`` from ``sequence [trials, time, ...]``, giving ``[trials, n, ...]``."""
    return sequence[torch.arange(len(time), device=time.device).unsqueeze(1), time]
