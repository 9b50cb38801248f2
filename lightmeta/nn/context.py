"""Encoders that infer a task from a set of transitions, the context."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightmeta import checks
from lightmeta.functional import Gaussian, product_of_gaussians
from lightmeta.functional.gaussians import from_precision
from lightmeta.nn.layers import MLP
from lightmeta.nn.part import Part

Memory = dict[str, Tensor]


class ContextEncoder(Part):
    """Maps a context to a posterior over the task latent z.

    A subclass defines ``build`` and ``forward``. An acting agent then keeps its latest transitions and
    encodes them anew for each episode; override the three memory methods to keep a summary instead.

    Attributes:
        stochastic: Whether z is sampled and pays a KL. If not, z is the posterior's mean.
    """

    stochastic = True

    def build(self, transition_size: int, latent_size: int) -> None:
        """Create the layers."""
        raise NotImplementedError

    def forward(self, context: Tensor, weight: Tensor) -> Gaussian:
        """The posterior ``[tasks, latent_size]``.

        Args:
            context: ``[tasks, n, transition_size]``.
            weight: ``[tasks, n]``, how many transitions each one stands for. Padding has 0, and an
                agent that has seen nothing yet passes only padding.
        """
        raise NotImplementedError

    def empty_memory(self, blank_context: Tensor) -> Memory:
        """The memory of agents that have seen nothing, given zeros ``[agents, n, transition_size]``."""
        return {"context": blank_context, "weight": torch.zeros_like(blank_context[..., 0])}

    def remember(self, memory: Memory, transition: Tensor) -> Memory:
        """The memory after ``transition [agents, transition_size]``."""
        return {
            "context": torch.cat([memory["context"][:, 1:], transition.unsqueeze(1)], 1),
            "weight": torch.cat([memory["weight"][:, 1:], torch.ones_like(transition[:, :1])], 1),
        }

    def recall(self, memory: Memory) -> Gaussian:
        """The posterior given everything in ``memory``."""
        return self(memory["context"], memory["weight"])


class ProductEncoder(ContextEncoder):
    """PEARL's encoder: each transition gives a Gaussian factor, and the posterior is their product.

    Args:
        hidden_sizes: The widths of the network that reads one transition.
    """

    def __init__(self, *, hidden_sizes: Sequence[int] = (64, 64)) -> None:
        super().__init__()
        checks.positive(hidden_sizes=hidden_sizes)
        self.hidden_sizes = hidden_sizes

    def build(self, transition_size: int, latent_size: int) -> None:
        self.latent_size = latent_size
        self.network = MLP(transition_size, self.hidden_sizes, 2 * latent_size)

    def factors(self, transitions: Tensor) -> Gaussian:
        mean, raw_variance = self.network(transitions).chunk(2, -1)
        return Gaussian(mean, softplus(raw_variance).clamp(min=1e-7))

    def forward(self, context: Tensor, weight: Tensor) -> Gaussian:
        return product_of_gaussians(self.factors(context), weight)

    def empty_memory(self, blank_context: Tensor) -> Memory:
        zeros = blank_context.new_zeros(len(blank_context), self.latent_size)
        return {"precision": zeros, "weighted_mean": zeros}

    def remember(self, memory: Memory, transition: Tensor) -> Memory:
        factor = self.factors(transition)
        return {
            "precision": memory["precision"] + 1 / factor.variance,
            "weighted_mean": memory["weighted_mean"] + factor.mean / factor.variance,
        }

    def recall(self, memory: Memory) -> Gaussian:
        return from_precision(memory["precision"], memory["weighted_mean"])


class DeterministicEncoder(ContextEncoder):
    """PEARL without the information bottleneck: z is the mean of the transitions' embeddings.

    Args:
        hidden_sizes: The widths of the network that reads one transition.
    """

    stochastic = False

    def __init__(self, *, hidden_sizes: Sequence[int] = (64, 64)) -> None:
        super().__init__()
        checks.positive(hidden_sizes=hidden_sizes)
        self.hidden_sizes = hidden_sizes

    def build(self, transition_size: int, latent_size: int) -> None:
        self.latent_size = latent_size
        self.network = MLP(transition_size, self.hidden_sizes, latent_size)

    def forward(self, context: Tensor, weight: Tensor) -> Gaussian:
        weight = weight.unsqueeze(-1)
        return self.recall({"sum": (weight * self.network(context)).sum(-2), "count": weight.sum(-2)})

    def empty_memory(self, blank_context: Tensor) -> Memory:
        zeros = blank_context.new_zeros(len(blank_context), self.latent_size)
        return {"sum": zeros, "count": zeros[:, :1]}

    def remember(self, memory: Memory, transition: Tensor) -> Memory:
        return {"sum": memory["sum"] + self.network(transition), "count": memory["count"] + 1}

    def recall(self, memory: Memory) -> Gaussian:
        mean = memory["sum"] / memory["count"].clamp(min=1)
        return Gaussian(mean, torch.zeros_like(mean))


class NoContext(ContextEncoder):
    """The control: z is always 0, so the agent cannot tell tasks apart."""

    stochastic = False

    def __init__(self) -> None:
        super().__init__()

    def build(self, transition_size: int, latent_size: int) -> None:
        self.latent_size = latent_size

    def forward(self, context: Tensor, weight: Tensor) -> Gaussian:
        zeros = context.new_zeros(len(context), self.latent_size)
        return Gaussian(zeros, zeros)
