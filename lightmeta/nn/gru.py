"""A GRU over whole sequences, with a backward pass that suits a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear


def run_gru(gru: nn.GRU, inputs: Tensor, start: Tensor) -> Tensor:
    """The states ``[batch, time, size]`` of a one-layer ``gru``, from a detached ``start [batch, size]``."""
    if inputs.is_cuda or not torch.is_grad_enabled():
        return gru(inputs, start.unsqueeze(0).contiguous())[0]
    input_weight, state_weight, input_bias, state_bias = gru.parameters()
    driven = linear(inputs.transpose(0, 1), input_weight, input_bias)
    return _Recurrence.apply(driven, start, state_weight, state_bias).transpose(0, 1)


class _Recurrence(torch.autograd.Function):
    """r, z = σ(x + Wh + b), n = tanh(x + r·(Wh + b)) and h′ = (1 - z)·n + z·h, with time as the first axis.

    Autograd would spend some twenty small operations on each step. Here the gates' slopes are found for all
    steps at once, which leaves three.
    """

    @staticmethod
    def forward(ctx: Any, driven: Tensor, start: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size = start.shape[1]
        states = torch.cat([start.unsqueeze(0), start.new_empty(len(driven), *start.shape)])
        # These become r and z, Wh + b of the candidate, and n.
        gates, candidate = driven[..., : 2 * size] + bias[: 2 * size], driven[..., 2 * size :].clone()
        recalled = bias[2 * size :].expand_as(candidate).clone()
        to_gates, to_candidate = (part.T.contiguous() for part in weight.split(2 * size))
        before = states.unbind()
        steps = zip(before, before[1:], gates, *gates.chunk(2, -1), recalled, candidate, strict=False)
        for state, following, both, reset, update, memory, new in steps:
            both.addmm_(state, to_gates).sigmoid_()
            new.addcmul_(reset, memory.addmm_(state, to_candidate)).tanh_()
            torch.lerp(new, state, update, out=following)
        ctx.save_for_backward(states, gates, recalled, candidate, weight)
        return states[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        states, gates, recalled, candidate, weight = ctx.saved_tensors
        (reset, update), before = gates.chunk(2, -1), states[:-1]
        # How h′ moves with the argument of each non-linearity.
        by_candidate = (1 - update) * (1 - candidate.square())
        by_recalled = by_candidate * reset
        by_reset, by_update = (
            by_recalled * recalled * (1 - reset),
            (before - candidate) * update * (1 - update),
        )
        slopes = torch.stack([by_reset, by_update, by_recalled], 2)

        total = gradient.clone(memory_format=torch.contiguous_format)
        totals, flat = total.unbind(), slopes.flatten(2)
        steps = list(zip(slopes, flat, total.unsqueeze(2), update, strict=True))
        for time, (slope, row, spread, kept) in reversed(list(enumerate(steps))):
            slope.mul_(spread)
            if time:
                totals[time - 1].addcmul_(totals[time], kept).addmm_(row, weight)
        driven = torch.cat([slopes[:, :, :2].flatten(2), total * by_candidate], -1)
        return driven, None, flat.flatten(0, 1).T @ before.flatten(0, 1), flat.sum((0, 1))
