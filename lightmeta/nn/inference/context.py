"""Encoders that infer a task from transitions, the context. Those here take them in any order."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta.errors import ConfigError
from lightmeta.nn.inference.task_latents import DeterministicBlock, Posterior, TaskLatent
from lightmeta.nn.layers import MLP
from lightmeta.nn.memory.attention import MASKED, AttentionLayer, check_sizes
from lightmeta.nn.memory.base import CHECKED_STEPS, State, require_agreement
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spec import Spec


class ContextEncoder(Part):
    """Maps a context to a posterior over the task latent z.

    A subclass defines ``build`` and ``forward``. An acting agent then keeps its latest transitions and
    encodes them anew for each episode; override the three memory methods to keep a summary instead.

    Attributes:
        latent: The family of its posteriors.
        needs_order: Whether a context must be consecutive steps, with the padding last.
        needs_task: Whether it is given the true task's numbers, as a context of one, in place of steps.
    """

    needs_order = needs_task = False

    def choose_latent(self, spec: Spec, wanted: TaskLatent) -> TaskLatent:
        """The latent that ``build`` will get. Only a control departs from the ``wanted`` one."""
        return wanted

    def build(self, spec: Spec, transition_size: int, latent: TaskLatent) -> None:
        """Create the layers, after calling this."""
        self.latent, self._context_shape = latent, (spec.memory_steps, transition_size)

    def built(self, spec: Spec, transition_size: int, latent: TaskLatent) -> Self:
        encoder = super().built(spec, transition_size, latent)

        def both_ways() -> tuple[Tensor, Tensor]:
            context = torch.rand(2, min(CHECKED_STEPS, spec.memory_steps), transition_size)
            memory = encoder.empty_memory(2, context.device)
            for transition in context.unbind(1):
                memory = encoder.remember(memory, transition)
            whole = encoder(context, torch.ones(context.shape[:2]))
            return whole.parameters, encoder.recall(memory).parameters

        if not encoder.needs_task:
            require_agreement(encoder, both_ways, "remember")
        return encoder

    def forward(self, context: Tensor, weight: Tensor) -> Posterior:
        """The posterior ``[tasks]``.

        Args:
            context: ``[tasks, n, transition_size]``.
            weight: ``[tasks, n]``, how many transitions each one stands for. Padding has 0, and an
                agent that has seen nothing yet passes only padding.
        """
        raise NotImplementedError

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        """The memory of agents that have seen nothing."""
        context = torch.zeros(batch_size, *self._context_shape, device=device)
        return {"context": context, "weight": torch.zeros_like(context[..., 0])}

    def remember(self, memory: State, transition: Tensor) -> State:
        """The memory after ``transition [batch, transition_size]``."""
        return {
            "context": torch.cat([memory["context"][:, 1:], transition.unsqueeze(1)], 1),
            "weight": torch.cat([memory["weight"][:, 1:], torch.ones_like(transition[:, :1])], 1),
        }

    def recall(self, memory: State) -> Posterior:
        """The posterior given everything in ``memory``."""
        return self(memory["context"], memory["weight"])


class CausalEncoder(ContextEncoder):
    """An encoder that can give the posterior after every step of a context, in one pass."""

    def prefixes(self, context: Tensor, weight: Tensor) -> Posterior:
        """The posteriors ``[tasks, n + 1]`` after 0, 1, … steps. Those after padding mean nothing."""
        raise NotImplementedError


class FactorEncoder(CausalEncoder):
    """Gives each transition a distribution of its own, a factor, and pools the factors through a sum.

    Args:
        hidden_sizes: The widths of the network that reads one transition.
    """

    def __init__(self, *, hidden_sizes: Sequence[int] = (64, 64)) -> None:
        super().__init__()
        checks.positive(hidden_sizes=hidden_sizes)
        self.hidden_sizes = hidden_sizes

    def build(self, spec: Spec, transition_size: int, latent: TaskLatent) -> None:
        super().build(spec, transition_size, latent)
        self.network = MLP(transition_size, self.hidden_sizes, latent.parameter_size)

    def summands(self, factors: Tensor) -> Tensor:
        """What is summed of the ``factors``' parameters."""
        return self.latent.statistics(factors)

    def pool(self, total: Tensor, count: Tensor) -> Tensor:
        """The posterior's parameters, from the ``total`` of ``count [..., 1]`` summands."""
        raise NotImplementedError

    def _read(self, transitions: Tensor) -> Tensor:
        return self.summands(self.latent.constrain(self.network(transitions)))

    def forward(self, context: Tensor, weight: Tensor) -> Posterior:
        weight = weight.unsqueeze(-1)
        return self.recall({"total": (weight * self._read(context)).sum(1), "count": weight.sum(1)})

    def prefixes(self, context: Tensor, weight: Tensor) -> Posterior:
        weight = weight.unsqueeze(-1)
        total, count = (pad(each.cumsum(1), (0, 0, 1, 0)) for each in (weight * self._read(context), weight))
        return self.recall({"total": total, "count": count})

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        total = torch.zeros(batch_size, self.latent.parameter_size, device=device)
        return {"total": total, "count": torch.zeros(batch_size, 1, device=device)}

    def remember(self, memory: State, transition: Tensor) -> State:
        return {"total": memory["total"] + self._read(transition), "count": memory["count"] + 1}

    def recall(self, memory: State) -> Posterior:
        count = memory["count"]
        return self.latent.posterior(self.pool(memory["total"], count.where(count > 0, 1.0)), count)


class ProductEncoder(FactorEncoder):
    """PEARL's encoder: the product of the factors, which sharpens with every transition."""

    def pool(self, total: Tensor, count: Tensor) -> Tensor:
        return self.latent.product(total, count)


class TemperedProductEncoder(FactorEncoder):
    """OCEAN's encoder: the nth root of the product of n factors. A Gaussian keeps the product's mean."""

    def pool(self, total: Tensor, count: Tensor) -> Tensor:
        return self.latent.product(total / count, torch.ones_like(count))


class MeanEncoder(FactorEncoder):
    """The mean of the factors' parameters: for Gaussians, of their means and of their variances."""

    def summands(self, factors: Tensor) -> Tensor:
        return factors

    def pool(self, total: Tensor, count: Tensor) -> Tensor:
        return total / count


class SetAttentionEncoder(ContextEncoder):
    """Passes messages between all pairs of transitions, a complete graph, and then takes their mean.

    Args:
        size: The width of a transition's embedding.
        heads: The attention heads.
        layers: The rounds of messages.
    """

    def __init__(self, *, size: int = 32, heads: int = 2, layers: int = 1) -> None:
        super().__init__()
        check_sizes(size, heads, layers)
        self.size, self.heads, self.depth = size, heads, layers

    def build(self, spec: Spec, transition_size: int, latent: TaskLatent) -> None:
        super().build(spec, transition_size, latent)
        self.embed = MLP(transition_size, [2 * self.size], self.size)
        self.layers = nn.ModuleList(AttentionLayer(self.size, self.heads) for _ in range(self.depth))
        self.head = MLP(self.size, [2 * self.size], latent.parameter_size)

    def forward(self, context: Tensor, weight: Tensor) -> Posterior:
        # A transition that stands for w of them draws w times the attention.
        nodes, bias = self.embed(context), weight.log().clamp(min=MASKED)[:, None, None]
        for layer in self.layers:
            nodes, _ = layer(nodes, bias)
        count = weight.sum(1, keepdim=True)
        mean = (weight.unsqueeze(-1) * nodes).sum(1) / count.where(count > 0, 1.0)
        return self.latent.posterior(self.latent.constrain(self.head(mean)), count)


class NoContext(ContextEncoder):
    """The lower control: z is always 0, so the agent cannot tell tasks apart."""

    def __init__(self) -> None:
        super().__init__()

    def choose_latent(self, spec: Spec, wanted: TaskLatent) -> TaskLatent:
        return TaskLatent([DeterministicBlock()], wanted.size)

    def forward(self, context: Tensor, weight: Tensor) -> Posterior:
        return Posterior(self.latent, context.new_zeros(context.shape[0], self.latent.size))


class TrueTask(ContextEncoder):
    """The upper control: z is the task's own numbers, which the agent is told before it starts."""

    needs_task = True

    def __init__(self) -> None:
        super().__init__()

    def choose_latent(self, spec: Spec, wanted: TaskLatent) -> TaskLatent:
        if not spec.task_size:
            raise ConfigError("encoder is TrueTask, but this env's tasks hold no numbers. Choose another.")
        return TaskLatent([DeterministicBlock()], spec.task_size)

    def forward(self, context: Tensor, weight: Tensor) -> Posterior:
        return Posterior(self.latent, context[:, 0])

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        return {"task": torch.zeros(batch_size, self.latent.size, device=device)}

    def remember(self, memory: State, transition: Tensor) -> State:
        return {"task": transition}

    def recall(self, memory: State) -> Posterior:
        return Posterior(self.latent, memory["task"])
