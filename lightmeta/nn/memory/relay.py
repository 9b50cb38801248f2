"""The memory of stored agents that remembered only their last steps. Only a migration builds one."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.memory.base import Memory, State
from lightmeta.nn.memory.encoders import HistoryEncoder
from lightmeta.nn.memory.joined import JoinedEncoder
from lightmeta.spec import Spec

SUCCESSOR = "successor_"


class RelayEncoder(HistoryEncoder):
    """Gives ``inner``'s summary of the last ``relay_steps`` to twice as many steps.

    A second memory starts empty ``relay_steps`` after the first, and takes its place as much later.
    """

    def __init__(self, *, inner: HistoryEncoder | Memory, relay_steps: int) -> None:
        super().__init__()
        inner = JoinedEncoder(memories=[inner]) if isinstance(inner, Memory) else inner
        self._unbuilt, self.relay_steps = (inner,), relay_steps

    def build(self, spec: Spec) -> None:
        self.inner = self._unbuilt[0].built(spec)
        self.size = self.inner.size

    def forward(self, seen: StepFeatures) -> Tensor:
        (count, steps), relay = seen.reward.shape[:2], self.relay_steps
        spare = max(2, steps // relay + 1) * relay - steps
        windows = (pad(each, (0, 0, 0, spare)).unfold(1, 2 * relay, relay).mT.flatten(0, 1) for each in seen)
        summaries = self.inner(StepFeatures(*windows)).unflatten(0, (count, -1))
        return torch.cat([summaries[:, 0, :relay], summaries[:, :, relay:-1].flatten(1, 2)], 1)[
            :, : steps + 1
        ]

    def empty_memory(self, batch_size: int, device: torch.device) -> State:
        empty = self.inner.empty_memory(batch_size, device)
        successor = {SUCCESSOR + name: value for name, value in empty.items()}
        return empty | successor | {"window_age": torch.zeros(batch_size, 1, device=device)}

    def remember(self, memory: State, seen: StepFeatures) -> State:
        age = memory["window_age"] + 1
        relays, empty = age >= self.relay_steps, self.inner.empty_memory(age.shape[0], age.device)
        first, second = (
            self.inner.remember({name: memory[prefix + name] for name in empty}, seen)
            for prefix in ("", SUCCESSOR)
        )
        state = {"window_age": age * ~relays}
        for name, value in second.items():
            rows = relays.view(-1, *[1] * (value.dim() - 1))
            state[name], state[SUCCESSOR + name] = (
                value.where(rows, first[name]),
                empty[name].where(rows, value),
            )
        return state
