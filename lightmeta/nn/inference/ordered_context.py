"""Encoders that infer a task from a context in the order in which it happened."""

from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.functional.sequences import gather_steps
from lightmeta.nn.inference.context import CausalEncoder, ContextEncoder
from lightmeta.nn.inference.task_latents import Posterior, TaskLatent
from lightmeta.nn.layers import MLP
from lightmeta.nn.memory.attention import TransformerMemory
from lightmeta.nn.memory.base import Memory, State
from lightmeta.nn.memory.gru import GRUMemory
from lightmeta.nn.memory.joined import change_in_reward
from lightmeta.settings import checks
from lightmeta.spec import Spec

Kind = TypeVar("Kind", bound=ContextEncoder)


class OrderedEncoder(CausalEncoder):
    """Embeds each transition, feeds it to a ``Memory``, and reads the posterior off the summary."""

    needs_order = True

    def __init__(self, memory: Memory, reward_change: bool = False) -> None:
        super().__init__()
        self._unbuilt, self.reward_change = (memory,), reward_change

    def build(self, spec: Spec, transition_size: int, latent: TaskLatent) -> None:
        super().build(spec, transition_size, latent)
        (memory,) = self._unbuilt
        self.embed = MLP(transition_size + self.reward_change, [2 * memory.input_size], memory.input_size)
        self.head = MLP(memory.size, (), latent.parameter_size)
        self.memory = memory.built(memory.input_size, spec.memory_steps)

    def embedded(self, transition: Tensor, begun: Tensor, last_reward: Tensor) -> Tensor:
        """``begun [..., 1]`` is 0 on the first step, which has no ``last_reward``."""
        changes = [change_in_reward(transition[..., -1:], last_reward, begun)] if self.reward_change else []
        return self.embed(torch.cat([transition, *changes], -1))

    def inputs(self, context: Tensor) -> Tensor:
        """The memory's, for ``context [tasks, n, transition_size]``."""
        reward = context[..., -1:]
        begun = pad(torch.ones_like(reward[:, 1:]), (0, 0, 1, 0))
        return self.embedded(context, begun, reward.roll(1, 1))

    def forward(self, context: Tensor, weight: Tensor) -> Posterior:
        length, summaries = (weight > 0).sum(1, keepdim=True), self.memory.summaries(self.inputs(context))
        return self.recall({"summary": gather_steps(summaries, length)[:, 0], "context_length": length})

    def prefixes(self, context: Tensor, weight: Tensor) -> Posterior:
        length = pad(weight.cumsum(1), (1, 0)).unsqueeze(-1)
        return self.recall({"summary": self.memory.summaries(self.inputs(context)), "context_length": length})

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        length = torch.zeros(batch_size, 1, device=device)
        own = dict.fromkeys(["context_length", *["context_reward"] * self.reward_change], length)
        return self.memory.initial_state(batch_size, device) | own

    def remember(self, memory: State, transition: Tensor) -> State:
        length, reward = memory["context_length"], transition[..., -1:]
        embedded = self.embedded(transition, length.sign(), memory.get("context_reward", reward))
        own = {"context_length": length + 1} | ({"context_reward": reward} if self.reward_change else {})
        return self.memory.step(memory, embedded) | own

    def recall(self, memory: State) -> Posterior:
        parameters = self.latent.constrain(self.head(memory["summary"]))
        return self.latent.posterior(parameters, memory["context_length"])


class RecurrentEncoder(OrderedEncoder):
    """A ``GRUMemory`` of this ``size`` over the context.

    Args:
        reward_change: Whether it also reads how the reward has changed since the step before.
    """

    def __init__(self, *, size: int = 32, reward_change: bool = False) -> None:
        super().__init__(GRUMemory(size=size), reward_change)


class CausalAttentionEncoder(OrderedEncoder):
    """A ``TransformerMemory`` with these settings over the context, in SNAIL's role."""

    def __init__(self, *, size: int = 32, heads: int = 2, layers: int = 1) -> None:
        super().__init__(TransformerMemory(size=size, heads=heads, layers=layers))


def context_encoder(setting: ContextEncoder | Memory, kind: type[Kind]) -> Kind:
    """What a method's ``encoder`` stands for, if that is of this ``kind``."""
    encoder = OrderedEncoder(setting) if isinstance(setting, Memory) else setting
    checks.instance_of(kind, encoder=encoder)
    return cast(Kind, encoder)
