"""An agent as one pure function of raw tensors, which is the form that exporters need."""

import torch
from torch import Tensor, nn

from lightmeta.agents.base import Agent, select_rows
from lightmeta.spec import Experience, Field, Spec

RAW_TYPES = {"vector": torch.float32, "discrete": torch.int64, "image": torch.uint8}


def _flat(field: Field, raw: Tensor) -> Tensor:
    if field.kind == "discrete":
        raw = raw.unsqueeze(1) == torch.arange(field.start, field.start + field.size)
    if field.kind == "image":
        raw = raw.float().permute(0, *(1 + axis for axis in field.image_axes))
    return raw.float().reshape(-1, field.size)


class AgentStep(nn.Module):
    """Learns what the last action led to, and chooses the next, greedily.

    The memory is one tensor ``[batch, n]``: the agent's state, its last observation and action, and
    whether it has acted at all. So zeros begin a trial.
    """

    def __init__(self, agent: Agent, spec: Spec) -> None:
        super().__init__()
        self.agent, self.spec = agent, spec
        self.limits = [] if spec.discrete else [side.tolist() for side in spec.action_limits]
        self.initial = agent.initial_state(1, torch.device("cpu"))
        remembers = bool(self.initial)
        self.sizes = [1, spec.observation_size * remembers, spec.action_size * remembers]
        self.sizes += [value.numel() for value in self.initial.values()]

    def example_inputs(self, batch: int) -> dict[str, Tensor]:
        """Zeros for every input, in order and under its name."""
        inputs = {}
        for name in ("observation", "arrival"):
            for field in self.spec.observation_fields:
                shape = () if field.kind == "discrete" else field.shape
                key = name if field.name is None else f"{name}.{field.name}"
                inputs[key] = torch.zeros(batch, *shape, dtype=RAW_TYPES[field.kind])
        return inputs | {
            "reward": torch.zeros(batch),
            "episode_start": torch.zeros(batch, dtype=torch.bool),
            "noise": torch.zeros(batch, max(1, self.agent.noise_size)),
            "memory": torch.zeros(batch, sum(self.sizes)),
        }

    def output_names(self) -> list[str]:
        return ["action", "next_memory", *(f"belief.{name}" for name in self.agent.belief(self.initial))]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *raw, reward, episode_start, noise, memory = inputs
        agent, fields = self.agent, self.spec.observation_fields
        flat = [_flat(field, value) for field, value in zip(fields * 2, raw, strict=True)]
        observation, arrival = torch.cat(flat[: len(fields)], 1), torch.cat(flat[len(fields) :], 1)
        acted, *parts = memory.split(self.sizes, 1)
        state, kept = {}, []
        if self.initial:
            stored = zip(self.initial.items(), parts[2:], strict=True)
            state = {name: part.reshape(-1, *like.shape[1:]).to(like.dtype) for (name, like), part in stored}
            state = agent.observe(state, Experience(parts[0], parts[1], reward, arrival))
            state = select_rows(acted[:, 0] > 0, state, self.initial)
            started = agent.start_episode(state, noise[:, : agent.noise_size])
            state = agent.see(select_rows(episode_start | (acted[:, 0] == 0), started, state), observation)
        action = agent.act(state, observation, deterministic=True)
        if self.initial:
            kept = [
                observation,
                action,
                *(state[name].reshape(-1, like.numel()).float() for name, like in self.initial.items()),
            ]
        next_memory = torch.cat([torch.ones_like(acted), *kept], 1)
        return (
            self._env_action(action),
            next_memory,
            *(value.clone() for value in agent.belief(state).values()),
        )

    def _env_action(self, action: Tensor) -> Tensor:
        if self.spec.action_bounds is None:
            return action.argmax(-1) + self.spec.action_start
        low, high = (torch.tensor(side) for side in self.limits)
        return (
            ((high + low) / 2 + (high - low) / 2 * action)
            .clamp(low, high)
            .reshape(-1, *self.spec.action_shape)
        )
