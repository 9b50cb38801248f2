"""An agent whose memory is never older than the windows that it learned from."""

import torch

from lightmeta.agents.base import RecurrentAgent
from lightmeta.nn import Policy, Trunk
from lightmeta.nn.memory.base import State
from lightmeta.spec import Experience

SUCCESSOR = "successor_"


class WindowedAgent(RecurrentAgent):
    """Acts on a memory of its last steps: between half of ``window_steps`` and all of them.

    A second memory starts empty half a window after the first, and takes its place when that is full.
    """

    def __init__(self, policy: Policy, trunk: Trunk, window_steps: int) -> None:
        super().__init__(policy, trunk)
        self.relay_steps = max(1, window_steps // 2)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        empty = self.trunk.encoder.empty_memory(batch_size, device)
        successor = {SUCCESSOR + name: value for name, value in empty.items()}
        age = torch.zeros(batch_size, 1, device=device)
        return super().initial_state(batch_size, device) | successor | {"window_age": age}

    def observe(self, state: State, experience: Experience) -> State:
        age = state["window_age"] + 1
        relays = age >= self.relay_steps
        empty = self.trunk.encoder.empty_memory(age.shape[0], age.device)
        successor = self.trunk.step({name: state[SUCCESSOR + name] for name in empty}, experience)
        state = super().observe(state, experience)
        for name, value in successor.items():
            rows = relays.view(-1, *[1] * (value.dim() - 1))
            state[name], state[SUCCESSOR + name] = (
                value.where(rows, state[name]),
                empty[name].where(rows, value),
            )
        return state | {"window_age": age * ~relays}
