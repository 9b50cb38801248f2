"""Returns, targets and advantages. Time is the last axis."""

import torch
from torch import Tensor


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, discount: float | Tensor) -> Tensor:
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


def traced_returns(one_step: Tensor, reward: Tensor, discounts: Tensor, traces: Tensor) -> Tensor:
    """G_t = y_t + c_t·γ_t·(G_{t+1} - V_{t+1}), for ``one_step`` targets y_t = r_t + γ_t·V_{t+1}.

    All are ``[..., time]``. The trace c must be 0 on the last step.
    """
    return discounted_sums(one_step - traces * (one_step - reward), traces * discounts)


def horizon(rewards: Tensor, trial_steps: int) -> float:
    """How many steps values should look ahead, given a sample of ``rewards [n]``.

    It is 3·√trial_steps, since precise control is easier to learn over a short one. In a long trial, where
    a fall has far causes, it is a fifth of that trial, up to 200. And it is at least the wait for a reward:
    if one step in k departs from the median, the ratio below is k.
    """
    departures = (rewards.double() - rewards.median()).abs()
    wait = (departures.square().mean() / departures.mean().square()).nan_to_num(0)
    return max(3 * trial_steps**0.5, min(trial_steps, 1000) / 5, min(float(wait), trial_steps))


def lambda_returns(
    reward: Tensor, next_value: Tensor, discounts: Tensor, return_lambda: float | Tensor
) -> Tensor:
    """R_t = r_t + γ_t[(1 - λ)·V_{t+1} + λ·R_{t+1}], all ``[..., time]``. The last step bootstraps in full."""
    carried = discounts * return_lambda
    carried = torch.nn.functional.pad(carried[..., :-1], (0, 1))
    return discounted_sums(reward + (discounts - carried) * next_value, carried)
