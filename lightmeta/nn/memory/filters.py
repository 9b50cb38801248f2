"""A memory of learned linear filters over time."""

import math

import torch
from torch import Tensor, nn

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
        steps = inputs.shape[1]
        length = 16 * math.ceil(
            (steps + min(steps, self.window)) / 16
        )  # Long enough that nothing wraps around.
        # Multiplied in real parts, because a complex product's gradient is a view that no capture can replay.
        (a, b), (c, d) = (
            torch.view_as_real(torch.fft.rfft(each, length)).unbind(-1)
            for each in (self.embedding(inputs).float().mT, self.filters[:, :steps])
        )
        product = torch.view_as_complex(torch.stack([a * c - b * d, a * d + b * c], -1))
        return torch.fft.irfft(product, length)[..., :steps].mT
