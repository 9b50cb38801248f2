"""Transformer layers: over a set, or causal with a memory for acting step by step."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from lightmeta.errors import ConfigError
from lightmeta.nn.layers import MLP
from lightmeta.nn.memory.base import Memory, State
from lightmeta.settings import checks

# A score that masks a key. It is finite, because ONNX and half precision mishandle -inf.
MASKED = -1e4


def check_sizes(size: int, heads: int, layers: int) -> None:
    checks.positive(size=size, heads=heads, layers=layers)
    if size % heads:
        raise ConfigError(f"size must be a multiple of heads, which is {heads}, but is {size}.")


class AttentionLayer(nn.Module):
    """Attention and then an MLP, each normalised before and added to its input ``[batch, n, size]``."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size))
        self.mix = nn.Linear(size, size)
        self.network = nn.Sequential(nn.LayerNorm(size), MLP(size, [2 * size], size))

    def forward(self, tokens: Tensor, bias: Tensor, earlier: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The new tokens, and the keys and values ``[batch, keys, 2·size]`` that they attended to.

        Args:
            bias: Added to the scores; it broadcasts to ``[batch, heads, n, keys]``.
            earlier: Keys and values that come before those of ``tokens``.
        """
        query, entries = self.project(tokens).float().tensor_split([tokens.shape[-1]], -1)
        entries = entries if earlier is None else torch.cat([earlier, entries], 1)
        # A blank entry takes a share that shrinks as the others add up, so that a mean can also count.
        parts = (query, *pad(entries, (0, 0, 1, 0)).chunk(2, -1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = scaled_dot_product_attention(query, key, value, pad(bias, (1, 0)))
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        return tokens + self.network(tokens), entries


class TransformerMemory(Memory):
    """A causal transformer, which looks back as far as one training trial.

    Heads prefer recent steps, each to its own degree. That preference (ALiBi) is the only sense of position,
    so a sequence may outlast those seen in training.

    Args:
        size: The transformer's width.
        heads: Its attention heads.
        layers: Its depth.
    """

    slopes: Tensor

    def __init__(self, *, size: int = 32, heads: int = 2, layers: int = 1) -> None:
        super().__init__()
        check_sizes(size, heads, layers)
        self.size, self.input_size, self.heads, self.depth = size, size, heads, layers

    def build(self, input_size: int, max_steps: int) -> None:
        size, heads, self.window = self.size, self.heads, max_steps
        self.embedding = nn.Identity() if input_size == size else MLP(input_size, (), size)
        self.layers = nn.ModuleList(AttentionLayer(size, heads) for _ in range(self.depth))
        self.norm = nn.LayerNorm(size)
        slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
        self.register_buffer("slopes", slopes.view(1, -1, 1, 1), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        tokens, time = self.embedding(inputs), torch.arange(inputs.shape[1], device=inputs.device)
        age = time.unsqueeze(1) - time
        bias = (-self.slopes * age).masked_fill((age < 0) | (age >= self.window), MASKED)
        for layer in self.layers:
            tokens, _ = layer(tokens, bias)
        return self.norm(tokens).float()

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        shapes: dict[str, tuple[int, ...]] = {"summary": (self.size,), "length": (1,)}
        shapes |= {f"entries_{index}": (self.window, 2 * self.size) for index in range(len(self.layers))}
        return {name: torch.zeros(batch_size, *shape, device=device) for name, shape in shapes.items()}

    def step(self, state: State, input: Tensor) -> State:
        age = torch.arange(self.window - 1, -1, -1, device=input.device)
        bias = torch.where(age > state["length"].view(-1, 1, 1, 1), MASKED, -self.slopes * age)
        tokens, following = self.embedding(input).unsqueeze(1), {"length": state["length"] + 1}
        for index, layer in enumerate(self.layers):
            tokens, following[f"entries_{index}"] = layer(tokens, bias, state[f"entries_{index}"][:, 1:])
        return following | {"summary": self.norm(tokens[:, 0])}
