"""Encoders that read a trial one transition after another."""

from typing import Self

import torch
from torch import Tensor, nn

from lightmeta import checks
from lightmeta.errors import ConfigError
from lightmeta.nn.agreement import CHECKED_STEPS, require_agreement
from lightmeta.nn.attention import CausalAttention, check_sizes
from lightmeta.nn.gru import new_gru, run_gru, step_gru
from lightmeta.nn.layers import MLP
from lightmeta.nn.normalizer import Evidence
from lightmeta.nn.part import Part
from lightmeta.spec import Spec


class HistoryEncoder(Part):
    """Summarises all transitions so far. Reading step by step must equal reading the whole trial.

    Attributes:
        size: The length of a summary.
    """

    size: int

    def build(self, spec: Spec) -> None:
        """Create the layers."""
        raise NotImplementedError

    def built(self, spec: Spec) -> Self:
        encoder, steps = super().built(spec), min(CHECKED_STEPS, spec.memory_steps)
        sizes = (spec.observation_size, spec.action_size, 1, spec.observation_size, spec.observation_size)

        def both_ways() -> tuple[Tensor, Tensor]:
            evidence = Evidence(*(torch.rand(2, steps, size) for size in sizes))
            memories = [encoder.empty_memory(2, evidence.reward.device)]
            for time in range(steps):
                memories.append(
                    encoder.remember(memories[-1], Evidence(*(each[:, time] for each in evidence)))
                )
            return encoder(evidence), torch.stack([memory["summary"] for memory in memories], 1)

        require_agreement(encoder, both_ways)
        return encoder

    def forward(self, evidence: Evidence) -> Tensor:
        """For ``evidence [trials, time]``, the summary after 0, 1, … steps: ``[trials, time + 1, size]``."""
        raise NotImplementedError

    def empty_memory(self, batch_size: int, device: torch.device) -> dict[str, Tensor]:
        """The memory of agents that have seen nothing. Its entry ``summary`` is ``[batch, size]``."""
        return {"summary": torch.zeros(batch_size, self.size, device=device)}

    def remember(self, memory: dict[str, Tensor], evidence: Evidence) -> dict[str, Tensor]:
        """The memory after ``evidence [agents]``."""
        raise NotImplementedError


class GRUEncoder(HistoryEncoder):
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
        super().__init__()
        checks.positive(size=size, gradient_steps=gradient_steps)
        checks.non_negative(
            state_embedding=state_embedding,
            action_embedding=action_embedding,
            reward_embedding=reward_embedding,
            joint_embedding=joint_embedding,
        )
        self.widths = {"state": state_embedding, "action": action_embedding, "reward": reward_embedding}
        if not any(self.widths.values()):
            raise ConfigError("state_embedding, action_embedding and reward_embedding cannot all be 0.")
        self.size, self.joint_embedding, self.gradient_steps = size, joint_embedding, gradient_steps

    def build(self, spec: Spec) -> None:
        inputs = {"state": 2 * spec.observation_size, "action": spec.action_size, "reward": 1}
        self.embeddings = nn.ModuleDict(
            {name: nn.Linear(inputs[name], width) for name, width in self.widths.items() if width}
        )
        width = sum(self.widths.values())
        self.joint = nn.Linear(width, self.joint_embedding) if self.joint_embedding else None
        self.gru = new_gru(self.joint_embedding or width, self.size)

    def embed(self, evidence: Evidence) -> Tensor:
        state = torch.cat([evidence.next_observation, evidence.change], -1)
        inputs = {"state": state, "action": evidence.action, "reward": evidence.reward}
        embedded = torch.cat([layer(inputs[name]) for name, layer in self.embeddings.items()], -1).relu()
        return (self.joint(embedded).relu() if self.joint else embedded).float()

    def forward(self, evidence: Evidence, start: Tensor | None = None) -> Tensor:
        """With ``start [trials, size]``, it goes on from that summary."""
        embedded = self.embed(evidence)
        summaries = [embedded.new_zeros(len(embedded), 1, self.size) if start is None else start.unsqueeze(1)]
        for chunk in embedded.split(self.gradient_steps or embedded.shape[1], 1):
            summaries.append(run_gru(self.gru, chunk, summaries[-1][:, -1].detach()))
        return torch.cat(summaries, 1)

    def remember(self, memory: dict[str, Tensor], evidence: Evidence) -> dict[str, Tensor]:
        return {"summary": step_gru(self.gru, self.embed(evidence), memory["summary"])}


class TransformerEncoder(HistoryEncoder):
    """A causal transformer with one token for each transition. It looks back as far as one training trial.

    Args:
        size: The transformer's width.
        heads: Its attention heads.
        layers: Its depth.
    """

    def __init__(self, *, size: int = 32, heads: int = 2, layers: int = 1) -> None:
        super().__init__()
        check_sizes(size, heads, layers)
        self.size, self.heads, self.layers = size, heads, layers

    def build(self, spec: Spec) -> None:
        self.embedding = MLP(2 * spec.observation_size + spec.action_size + 1, [2 * self.size], self.size)
        self.attention = CausalAttention(self.size, self.heads, self.layers, spec.memory_steps)

    def embed(self, evidence: Evidence) -> Tensor:
        parts = [evidence.next_observation, evidence.change, evidence.action, evidence.reward]
        return self.embedding(torch.cat(parts, -1))

    def forward(self, evidence: Evidence) -> Tensor:
        return nn.functional.pad(self.attention(self.embed(evidence)), (0, 0, 1, 0))

    def empty_memory(self, batch_size: int, device: torch.device) -> dict[str, Tensor]:
        return self.attention.empty_memory(batch_size, device)

    def remember(self, memory: dict[str, Tensor], evidence: Evidence) -> dict[str, Tensor]:
        return self.attention.remember(memory, self.embed(evidence))
