"""Returns, targets and advantages. Time is the last axis."""

import torch
from torch import Tensor


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, discount: float) -> Tensor:
    """r + γ(1 - d)·V(s′). Only termination stops the bootstrap; a time limit does not."""
    return reward + discount * (1 - terminated) * next_value


def discounted_sums(values: Tensor, discounts: Tensor) -> Tensor:
    """x_t = values_t + discounts_t · x_{t+1}, for ``[..., time]`` tensors, with 0 after the end."""
    # A doubling scan: log₂(time) tensor operations in place of one per step.
    shift = 1
    while shift < values.shape[-1]:
        values = values + discounts * torch.nn.functional.pad(values[..., shift:], (0, shift))
        discounts = discounts * torch.nn.functional.pad(discounts[..., shift:], (0, shift))
        shift *= 2
    return values


def generalized_advantages(
    reward: Tensor, value: Tensor, ended: Tensor, valid: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """GAE(γ, λ), ``[..., time]``, and 0 on padding.

    Args:
        reward: ``[..., time]``.
        value: ``[..., time + 1]``; the entry after a row's last valid step is its bootstrap value.
        ended: ``[..., time]``; 1 where nothing can be earned after the step.
        valid: ``[..., time]``; 0 on padding.
        discount: γ.
        gae_lambda: λ.
    """
    errors = td_target(reward, ended, value[..., 1:], discount) - value[..., :-1]
    return discounted_sums(errors * valid, discount * gae_lambda * (1 - ended))
