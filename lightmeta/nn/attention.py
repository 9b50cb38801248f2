"""Transformer layers: over a set, or causal with a memory for acting step by step."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from lightmeta import checks
from lightmeta.errors import ConfigError
from lightmeta.nn.layers import MLP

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


class CausalAttention(nn.Module):
    """Each step attends to the latest ``window`` steps. Heads prefer recent ones, each to its own degree.

    That preference (ALiBi) is the only sense of position, so a sequence may outlast those seen in training.
    """

    slopes: Tensor

    def __init__(self, size: int, heads: int, layers: int, window: int) -> None:
        super().__init__()
        self.size, self.window = size, window
        self.layers: Sequence[AttentionLayer] = nn.ModuleList(
            AttentionLayer(size, heads) for _ in range(layers)
        )  # type: ignore[assignment]
        self.norm = nn.LayerNorm(size)
        slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
        self.register_buffer("slopes", slopes.view(1, -1, 1, 1), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The summary after each of ``tokens [batch, time, size]``, in the same shape."""
        time = torch.arange(tokens.shape[1], device=tokens.device)
        age = time.unsqueeze(1) - time
        bias = (-self.slopes * age).masked_fill((age < 0) | (age >= self.window), MASKED)
        for layer in self.layers:
            tokens, _ = layer(tokens, bias)
        return self.norm(tokens).float()

    def empty_memory(self, batch_size: int, device: torch.device) -> dict[str, Tensor]:
        shapes: dict[str, tuple[int, ...]] = {"summary": (self.size,), "length": (1,)}
        shapes |= {f"entries_{index}": (self.window, 2 * self.size) for index in range(len(self.layers))}
        return {name: torch.zeros(batch_size, *shape, device=device) for name, shape in shapes.items()}

    def remember(self, memory: dict[str, Tensor], token: Tensor) -> dict[str, Tensor]:
        """The memory after ``token [batch, size]``. Its ``summary`` is what ``forward`` gives there."""
        age = torch.arange(self.window - 1, -1, -1, device=token.device)
        bias = torch.where(age > memory["length"].view(-1, 1, 1, 1), MASKED, -self.slopes * age)
        tokens, following = token.unsqueeze(1), {"length": memory["length"] + 1}
        for index, layer in enumerate(self.layers):
            tokens, following[f"entries_{index}"] = layer(tokens, bias, memory[f"entries_{index}"][:, 1:])
        return following | {"summary": self.norm(tokens[:, 0])}
