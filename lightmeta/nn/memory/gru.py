"""A GRU, with passes over whole sequences that suit a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightmeta.nn.memory.base import Memory, State
from lightmeta.settings import checks

# Each gives gradient·f′ from f's output, in one pass over memory.
_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


class GRUMemory(Memory):
    """One GRU layer, which starts with orthogonal weights and zero biases.

    Args:
        size: Its width.
        gradient_steps: Backpropagate through chunks of this many steps, not through the whole trial.
    """

    can_resume = True

    def __init__(self, *, size: int = 64, gradient_steps: int | None = None) -> None:
        super().__init__()
        checks.positive(size=size, gradient_steps=gradient_steps)
        self.size, self.input_size, self.gradient_steps = size, size, gradient_steps

    def build(self, input_size: int, max_steps: int) -> None:
        self.gru = nn.GRU(input_size, self.size, batch_first=True)
        for name, parameter in self.gru.named_parameters():
            nn.init.orthogonal_(parameter) if "weight" in name else nn.init.zeros_(parameter)

    @torch.compiler.disable  # It would unroll the loop over time.
    def forward(self, inputs: Tensor, start: Tensor | None = None) -> Tensor:
        start, chunks = inputs.new_zeros(len(inputs), self.size) if start is None else start, []
        for chunk in inputs.split(self.gradient_steps or inputs.shape[1], 1):
            chunks.append(run_gru(self.gru, chunk, start.detach()))
            start = chunks[-1][:, -1]
        return torch.cat(chunks, 1) if len(chunks) > 1 else chunks[0]

    @torch.compiler.disable  # Each call around a break would cost two more graphs.
    def summaries(self, inputs: Tensor, *start: Tensor) -> Tensor:
        return super().summaries(inputs, *start)

    def step(self, state: State, input: Tensor) -> State:
        return {"summary": torch.gru_cell(input, state["summary"], *self.gru.all_weights[0])}


def run_gru(gru: nn.GRU, inputs: Tensor, start: Tensor) -> Tensor:
    """The states ``[batch, time, size]``, from a detached ``start [batch, size]``."""
    # Rounding would add up over the steps, and the acting agent runs in float32.
    with torch.autocast(inputs.device.type, enabled=False):
        if inputs.is_cuda:
            with _without_tf32():
                return gru(inputs, start.unsqueeze(0).contiguous())[0]
        by_time = inputs.transpose(0, 1).contiguous()
        return _Recurrence.apply(by_time, start, *gru.parameters()).transpose(0, 1)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN rounds a GRU's products to TF32, which a single step does not."""
    settings: Any = torch.backends.cudnn.rnn
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


class _Recurrence(torch.autograd.Function):
    """r, z = σ(Ux + Wh), n = tanh(Ux + r·Wh) and h′ = (1 - z)·n + z·h, with time as the first axis.

    Autograd would spend some twenty small operations on each step. Here the gates' slopes are found for all
    steps at once, which leaves three. A step's row has four blocks: n, r, z, and the Wh inside n. The input
    drives the first three and the state the last three, so each needs one product and no copy.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, start: Tensor, *weights: Tensor) -> Tensor:
        input_weight, state_weight, input_bias, state_bias = weights
        size, input_weight = start.shape[1], input_weight.roll(start.shape[1], 0)
        bias = nn.functional.pad(input_bias.roll(size), (0, size)) + nn.functional.pad(state_bias, (size, 0))
        rows = bias.expand(*inputs.shape[:2], -1).clone()
        rows.flatten(0, 1)[:, :-size].addmm_(inputs.flatten(0, 1), input_weight.T)
        states = start.new_empty(len(inputs) + 1, *start.shape)
        states[0], new = start, torch.empty_like(states[1:])
        before, recurrent = states.unbind(), state_weight.T.contiguous()
        blocks = rows[..., size:], rows[..., size:-size], *rows.split(size, -1), new
        for state, following, *step in zip(before, before[1:], *blocks, strict=False):
            from_state, gates, driven, reset, update, recalled, candidate = step
            from_state.addmm_(state, recurrent)
            gates.sigmoid_()
            torch.addcmul(driven, reset, recalled, out=candidate).tanh_()
            torch.lerp(candidate, state, update, out=following)
        ctx.save_for_backward(inputs, states, rows, new, input_weight, state_weight)
        return states[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, states, rows, new, input_weight, state_weight = ctx.saved_tensors
        size, before = states.shape[-1], states[:-1]
        _, reset, update, recalled = rows.split(size, -1)
        # How h′ moves with each block, before its non-linearity.
        slopes = torch.empty_like(rows)
        by_new, by_reset, by_update, by_recalled = slopes.split(size, -1)
        _through_tanh(torch.neg(update, out=by_new).add_(1), new, grad_input=by_new)
        torch.mul(by_new, reset, out=by_recalled)
        _through_sigmoid(torch.mul(by_new, recalled, out=by_reset), reset, grad_input=by_reset)
        _through_sigmoid(torch.sub(before, new, out=by_update), update, grad_input=by_update)

        total = gradient.clone(memory_format=torch.contiguous_format)
        totals = total.unbind()
        steps = zip(
            slopes.unflatten(-1, (4, size)), slopes[..., size:], total.unsqueeze(2), update, strict=True
        )
        for time, (slope, to_state, spread, kept) in reversed(list(enumerate(steps))):
            slope.mul_(spread)
            if time:
                totals[time - 1].addcmul_(totals[time], kept).addmm_(to_state, state_weight)
        flat = slopes.flatten(0, 1)
        to_input, to_state, to_bias = flat[:, :-size], flat[:, size:], flat.sum(0)
        return (
            (to_input @ input_weight).view_as(inputs),
            None,
            (to_input.T @ inputs.flatten(0, 1)).roll(-size, 0),
            to_state.T @ before.flatten(0, 1),
            to_bias[:-size].roll(-size),
            to_bias[size:].clone(),
        )
