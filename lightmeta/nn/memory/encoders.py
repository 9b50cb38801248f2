"""Encoders that read a trial one transition after another."""

from typing import Self

import torch
from torch import Tensor, nn

from lightmeta.errors import ConfigError
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.layers import MLP
from lightmeta.nn.memory.attention import TransformerMemory
from lightmeta.nn.memory.base import CHECKED_STEPS, Memory, State, require_agreement
from lightmeta.nn.memory.gru import GRUMemory
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spec import Spec


class HistoryEncoder(Part):
    """Summarises all transitions so far. Reading step by step must equal reading the whole trial.

    Attributes:
        size: The length of a summary.
        can_resume: As for a ``Memory``.
        summary_cost: What ``PredictiveSAC`` charges for a summary's squared length, beside its predictions.
    """

    size: int
    can_resume, summary_cost = False, 0.0

    def build(self, spec: Spec) -> None:
        """Create the layers."""
        raise NotImplementedError

    def built(self, spec: Spec) -> Self:
        encoder, steps = super().built(spec), min(CHECKED_STEPS, spec.memory_steps)
        sizes = (spec.observation_size, spec.action_size, 1, spec.observation_size, spec.observation_size)

        def both_ways() -> tuple[Tensor, Tensor]:
            seen = StepFeatures(*(torch.rand(2, steps, size) for size in sizes))
            memories = [encoder.empty_memory(2, seen.reward.device)]
            for time in range(steps):
                memories.append(
                    encoder.remember(memories[-1], StepFeatures(*(each[:, time] for each in seen)))
                )
            return encoder(seen), torch.stack([memory["summary"] for memory in memories], 1)

        require_agreement(encoder, both_ways, "remember")
        return encoder

    def forward(self, seen: StepFeatures) -> Tensor:
        """For ``seen [trials, time]``, the summary after 0, 1, … steps: ``[trials, time + 1, size]``."""
        raise NotImplementedError

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        """The memory of agents that have seen nothing. Its entry ``summary`` is ``[batch, size]``."""
        return {"summary": torch.zeros(batch_size, self.size, device=device)}

    def remember(self, memory: State, seen: StepFeatures) -> State:
        """The memory after ``seen [agents]``."""
        raise NotImplementedError


class MemoryEncoder(HistoryEncoder):
    """Embeds each transition (s′, s′ - s, a, r) by an MLP, and feeds it to a ``Memory``."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._unbuilt, self.size, self.can_resume = (memory,), memory.size, memory.can_resume

    def build(self, spec: Spec) -> None:
        self.memory = self._unbuilt[0].built(self.build_embedding(spec), spec.memory_steps)

    def build_embedding(self, spec: Spec) -> int:
        """Create the layers of ``embed``, and give the length of its result."""
        width = self._unbuilt[0].input_size
        self.embedding = MLP(2 * spec.observation_size + spec.action_size + 1, [2 * width], width)
        return width

    def embed(self, seen: StepFeatures) -> Tensor:
        return self.embedding(torch.cat([seen.next_observation, seen.change, seen.action, seen.reward], -1))

    def forward(self, seen: StepFeatures, *start: Tensor) -> Tensor:
        return self.memory.summaries(self.embed(seen), *start)

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        return self.memory.initial_state(batch_size, device)

    def remember(self, memory: State, seen: StepFeatures) -> State:
        return self.memory.step(memory, self.embed(seen))


class GRUEncoder(MemoryEncoder):
    """Embeds the state, the action and the reward, each on its own, and feeds them to a GRU.

    Args:
        size: The GRU's width.
        state_embedding: The width for s′ and s′ - s. For all three embeddings, 0 drops the input.
        action_embedding: The width for the action.
        reward_embedding: The width for the reward.
        joint_embedding: The width of one more layer that mixes the three; 0 for none.
        gradient_steps: Backpropagate through chunks of this many steps, not through the whole trial.
    """

    def __init__(
        self,
        *,
        size: int = 64,
        state_embedding: int = 32,
        action_embedding: int = 16,
        reward_embedding: int = 16,
        joint_embedding: int = 0,
        gradient_steps: int | None = None,
    ) -> None:
        super().__init__(GRUMemory(size=size, gradient_steps=gradient_steps))
        checks.non_negative(
            state_embedding=state_embedding,
            action_embedding=action_embedding,
            reward_embedding=reward_embedding,
            joint_embedding=joint_embedding,
        )
        self.widths = {"state": state_embedding, "action": action_embedding, "reward": reward_embedding}
        if not any(self.widths.values()):
            raise ConfigError("state_embedding, action_embedding and reward_embedding cannot all be 0.")
        self.joint_embedding = joint_embedding

    def build_embedding(self, spec: Spec) -> int:
        inputs = {"state": 2 * spec.observation_size, "action": spec.action_size, "reward": 1}
        self.embeddings = nn.ModuleDict(
            {name: nn.Linear(inputs[name], width) for name, width in self.widths.items() if width}
        )
        width = sum(self.widths.values())
        self.joint = nn.Linear(width, self.joint_embedding) if self.joint_embedding else None
        return self.joint_embedding or width

    def embed(self, seen: StepFeatures) -> Tensor:
        state = torch.cat([seen.next_observation, seen.change], -1)
        inputs = {"state": state, "action": seen.action, "reward": seen.reward}
        embedded = torch.cat([layer(inputs[name]) for name, layer in self.embeddings.items()], -1).relu()
        return (self.joint(embedded).relu() if self.joint else embedded).float()


class TransformerEncoder(MemoryEncoder):
    """A causal transformer with one token for each transition. It looks back as far as one training trial.

    Args:
        size: The transformer's width.
        heads: Its attention heads.
        layers: Its depth.
    """

    def __init__(self, *, size: int = 32, heads: int = 2, layers: int = 1) -> None:
        super().__init__(TransformerMemory(size=size, heads=heads, layers=layers))


def history_encoder(setting: HistoryEncoder | Memory) -> HistoryEncoder:
    """What a method's ``encoder`` stands for."""
    encoder = MemoryEncoder(setting) if isinstance(setting, Memory) else setting
    checks.instance_of(HistoryEncoder, encoder=encoder)
    return encoder
