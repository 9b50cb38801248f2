"""An encoder that feeds several memories at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from lightmeta.errors import ConfigError
from lightmeta.functional.two_hot import symlog
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.layers import MLP
from lightmeta.nn.memory.base import MaxMemory, MeanMemory, Memory, State
from lightmeta.nn.memory.encoders import HistoryEncoder
from lightmeta.nn.memory.filters import FilterMemory
from lightmeta.settings import checks
from lightmeta.spec import Spec

ACTION_GAIN = 0.2


def change_in_reward(reward: Tensor, last_reward: Tensor, begun: Tensor) -> Tensor:
    """0 until a trial has ``begun``. Small changes matter and large ones happen, so it is on a log scale."""
    return symlog(8 * begun * (reward - last_reward))


class JoinedEncoder(HistoryEncoder):
    """Embeds each whole transition, and puts the summaries of several memories side by side.

    It also reads whether a step is the first, and how the reward has changed. Beside the action, that change
    says which way is better.

    Args:
        memories: By default a ``FilterMemory`` for order and a ``MeanMemory`` for all that has happened.
        hidden_sizes: The layer widths of the embedding, of which the last is also its length.
    """

    def __init__(
        self, *, memories: Sequence[Memory] | None = None, hidden_sizes: Sequence[int] = (64, 64)
    ) -> None:
        super().__init__()
        checks.positive(hidden_sizes=hidden_sizes)
        self._unbuilt = (FilterMemory(), MeanMemory(size=32)) if memories is None else tuple(memories)
        if not (self._unbuilt and hidden_sizes):
            raise ConfigError("memories and hidden_sizes each need at least one entry.")
        for memory in self._unbuilt:
            checks.instance_of(Memory, memories=memory)
        self.hidden_sizes, self.size = hidden_sizes, sum(memory.size for memory in self._unbuilt)

    def build(self, spec: Spec) -> None:
        width = self.hidden_sizes[-1]
        self.embedding = MLP(3 * spec.observation_size + spec.action_size + 3, self.hidden_sizes, width)
        self.memories: Any = nn.ModuleList(each.built(width, spec.memory_steps) for each in self._unbuilt)

    def embed(self, seen: StepFeatures, begun: Tensor, last_reward: Tensor) -> Tensor:
        """``begun [..., 1]`` is 0 on the first step, which has no ``last_reward``."""
        change = change_in_reward(seen.reward, last_reward, begun)
        embedded = self.embedding(torch.cat([*seen, 3 * (1 - begun), change], -1))
        return layer_norm(embedded, embedded.shape[-1:])

    def forward(self, seen: StepFeatures) -> Tensor:
        begun = pad(torch.ones_like(seen.reward[:, 1:]), (0, 0, 1, 0))
        embedded = self.embed(seen, begun, seen.reward.roll(1, 1))
        return torch.cat([memory.summaries(embedded) for memory in self.memories], -1)

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        zeros = torch.zeros(batch_size, 1, device=device)
        return _joined([memory.initial_state(batch_size, device) for memory in self.memories], zeros, zeros)

    def remember(self, memory: State, seen: StepFeatures) -> State:
        embedded, states = self.embed(seen, memory["begun"], memory["reward"]), []
        for index, each in enumerate(self.memories):
            own = {name.partition(".")[2]: memory[name] for name in memory if name.startswith(f"{index}.")}
            states.append(each.step(own, embedded))
        return _joined(states, torch.ones_like(seen.reward), seen.reward)


class CompactEncoder(JoinedEncoder):
    """A ``JoinedEncoder`` whose memories an MLP reads out, beside the numbers of the last action.

    Both are kept small, so the heads lean on them only where that pays. At full size they slow the learning
    of a gait. With a delay, the last action is the one that is under way.

    Args:
        memories: By default filters for order, a mean for all that has happened, and a maximum for what has
            happened once. None needs a loop over time.
        hidden_sizes: The layer widths of the embedding.
        size: The length of the read-out.
    """

    summary_cost = 0.4

    def __init__(
        self, *, memories: Sequence[Memory] | None = None, hidden_sizes: Sequence[int] = (64,), size: int = 32
    ) -> None:
        usual = FilterMemory(), MeanMemory(size=32), MaxMemory(size=16)
        super().__init__(memories=usual if memories is None else memories, hidden_sizes=hidden_sizes)
        checks.positive(size=size)
        self._sizes = self.size, size

    def build(self, spec: Spec) -> None:
        super().build(spec)
        self.read_out = MLP(self._sizes[0], self.hidden_sizes[-1:], self._sizes[1], output_scale=0.1)
        self.numbers = spec.actions.numbers
        self.size = self.numbers + self._sizes[1]

    def _summary(self, joined: Tensor, last_action: Tensor) -> Tensor:
        return torch.cat([ACTION_GAIN * last_action[..., : self.numbers], self.read_out(joined)], -1)

    def forward(self, seen: StepFeatures) -> Tensor:
        return self._summary(super().forward(seen), pad(seen.action, (0, 0, 1, 0)))

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        memory = super().empty_memory(batch_size, device)
        return memory | {"summary": pad(self.read_out(memory["summary"]), (self.numbers, 0))}

    def remember(self, memory: State, seen: StepFeatures) -> State:
        memory = super().remember(memory, seen)
        return memory | {"summary": self._summary(memory["summary"], seen.action)}


def _joined(states: Sequence[State], begun: Tensor, reward: Tensor) -> State:
    own = {f"{index}.{name}": value for index, state in enumerate(states) for name, value in state.items()}
    return own | {
        "summary": torch.cat([each["summary"] for each in states], -1),
        "begun": begun,
        "reward": reward,
    }
