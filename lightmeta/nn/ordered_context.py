"""Encoders that infer a task from a context in the order in which it happened."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta import checks
from lightmeta.functional import gather_steps
from lightmeta.nn.attention import CausalAttention, check_sizes
from lightmeta.nn.context import CausalEncoder, Memory
from lightmeta.nn.gru import new_gru, run_gru, step_gru
from lightmeta.nn.layers import MLP
from lightmeta.nn.task_latents import Posterior, TaskLatent
from lightmeta.spec import Spec


class OrderedEncoder(CausalEncoder):
    """Embeds each transition, summarises the embeddings so far, and reads the posterior off that summary."""

    needs_order = True
    size: int

    def build(self, spec: Spec, transition_size: int, latent: TaskLatent) -> None:
        super().build(spec, transition_size, latent)
        self.embed = MLP(transition_size, [2 * self.size], self.size)
        self.head = MLP(self.size, (), latent.parameter_size)

    def summarise(self, embedded: Tensor) -> Tensor:
        """The summary after each of ``embedded [tasks, n, size]``, in the same shape."""
        raise NotImplementedError

    def _summaries(self, context: Tensor) -> Tensor:
        return pad(self.summarise(self.embed(context)), (0, 0, 1, 0))

    def forward(self, context: Tensor, weight: Tensor) -> Posterior:
        length = (weight > 0).sum(1, keepdim=True)
        return self.recall(
            {"summary": gather_steps(self._summaries(context), length)[:, 0], "length": length}
        )

    def prefixes(self, context: Tensor, weight: Tensor) -> Posterior:
        length = pad(weight.cumsum(1), (1, 0)).unsqueeze(-1)
        return self.recall({"summary": self._summaries(context), "length": length})

    def recall(self, memory: Memory) -> Posterior:
        return self.latent.posterior(self.latent.constrain(self.head(memory["summary"])), memory["length"])


class RecurrentEncoder(OrderedEncoder):
    """A GRU over the context.

    Args:
        size: The GRU's width.
    """

    def __init__(self, *, size: int = 32) -> None:
        super().__init__()
        checks.positive(size=size)
        self.size = size

    def build(self, spec: Spec, transition_size: int, latent: TaskLatent) -> None:
        super().build(spec, transition_size, latent)
        self.gru: nn.GRU = new_gru(self.size, self.size)

    def summarise(self, embedded: Tensor) -> Tensor:
        return run_gru(self.gru, embedded, embedded.new_zeros(len(embedded), self.size))

    def empty_memory(self, batch_size: int, device: torch.device) -> Memory:
        summary = torch.zeros(batch_size, self.size, device=device)
        return {"summary": summary, "length": torch.zeros(batch_size, 1, device=device)}

    def remember(self, memory: Memory, transition: Tensor) -> Memory:
        summary = step_gru(self.gru, self.embed(transition), memory["summary"])
        return {"summary": summary, "length": memory["length"] + 1}


class CausalAttentionEncoder(OrderedEncoder):
    """A causal transformer over the context, in SNAIL's role. It looks back as far as one training trial.

    Args:
        size: The transformer's width.
        heads: Its attention heads.
        layers: Its depth.
    """

    def __init__(self, *, size: int = 32, heads: int = 2, layers: int = 1) -> None:
        super().__init__()
        check_sizes(size, heads, layers)
        self.size, self.heads, self.layers = size, heads, layers

    def build(self, spec: Spec, transition_size: int, latent: TaskLatent) -> None:
        super().build(spec, transition_size, latent)
        self.attention = CausalAttention(self.size, self.heads, self.layers, spec.memory_steps)

    def summarise(self, embedded: Tensor) -> Tensor:
        return self.attention(embedded)

    def empty_memory(self, batch_size: int, device: torch.device) -> Memory:
        return self.attention.empty_memory(batch_size, device)

    def remember(self, memory: Memory, transition: Tensor) -> Memory:
        return self.attention.remember(memory, self.embed(transition))
