"""A memory of learned linear filters over time."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lightmeta.nn.memory.base import Memory, State
from lightmeta.settings import checks


class FilterMemory(Memory):
    """m_t = Σ_k w_k ⊙ e_{t-k}: each channel weighs each lag k by a number of its own.

    Filters start as averages over ever longer times. As no gradient fades on its way to a lag, an exact delay
    is learned as fast as a short one. A whole trial costs one Fourier transform, and no loop over time.

    Args:
        size: The channels.
        window: How many steps it looks back, unless a training trial has fewer.
    """

    def __init__(self, *, size: int = 32, window: int = 128) -> None:
        super().__init__()
        checks.positive(size=size, window=window)
        self.size, self.window = size, window

    def build(self, input_size: int, max_steps: int) -> None:
        self.window, self.embedding = min(self.window, max_steps), nn.Linear(input_size, self.size)
        times = torch.logspace(-1, math.log2(self.window), self.size, base=2).unsqueeze(1)
        self.filters = nn.Parameter(nn.functional.normalize((-torch.arange(self.window) / times).exp()))

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        past = torch.zeros(batch_size, self.size, self.window, device=device)
        return {"summary": past.sum(-1), "past": past}

    def step(self, state: State, input: Tensor) -> State:
        past = torch.cat([self.embedding(input).unsqueeze(-1), state["past"][..., :-1]], -1)
        return {"summary": (past * self.filters).sum(-1), "past": past}

    def forward(self, inputs: Tensor) -> Tensor:
        return _Convolution.apply(self.embedding(inputs).float().mT, self.filters[:, : inputs.shape[1]]).mT


class _Convolution(torch.autograd.Function):
    """Of ``signals [batch, size, time]`` with ``filters [size, lags]``, as a product of their spectra.

    Its gradients are correlations, which take half of the transforms that autograd would.
    """

    @staticmethod
    def forward(ctx: Any, signals: Tensor, filters: Tensor) -> Tensor:
        steps, ctx.lags = signals.shape[-1], filters.shape[-1]
        # Long enough that nothing wraps around, and with small factors.
        ctx.length = min(n << max(0, math.ceil(math.log2((steps + ctx.lags) / n))) for n in (4, 5, 6))
        spectra = [torch.fft.rfft(each, ctx.length) for each in (signals, filters)]
        ctx.save_for_backward(*spectra)
        return torch.fft.irfft(spectra[0] * spectra[1], ctx.length)[..., :steps]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        # A lazy conjugate is a view that no capture can replay.
        signals, filters = map(torch.conj_physical, ctx.saved_tensors)
        spectrum = torch.fft.rfft(gradient, ctx.length)
        return (
            torch.fft.irfft(spectrum * filters, ctx.length)[..., : gradient.shape[-1]],
            torch.fft.irfft((spectrum * signals).sum(0), ctx.length)[..., : ctx.lags],
        )
