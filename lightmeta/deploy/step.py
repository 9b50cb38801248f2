"""An agent as one pure function of raw tensors, which is the form that exporters need."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta.agents.base import Agent
from lightmeta.agents.probing import knowledge
from lightmeta.agents.stepping import advance, if_sound, select_rows
from lightmeta.methods.estimating import Instruments
from lightmeta.nn.inference.monitor import Watch
from lightmeta.spaces import Field
from lightmeta.spec import Experience, Spec

# All other fields are given as float32.
RAW_TYPES = {"discrete": torch.int64, "image": torch.uint8}
# The memory's first number, once the agent has acted: on a whole observation, or on one that was held.
SOUND, HELD = 1.0, 2.0


def _named(prefix: str, field: Field) -> str:
    return prefix if field.name is None else f"{prefix}.{field.name}"


class AgentStep(nn.Module):
    """Learns what the last action led to, and chooses the next, greedily.

    The memory is one tensor ``[batch, n]``: the agent's state, its last observation and action,
    whether it has acted at all, for a probe how often, and a monitor's own. So zeros begin a trial.

    A model cannot raise. So it acts on the last finite value of a reading that is NaN or infinite, and learns
    nothing from a step that held one.

    Args:
        applied_action: Take the last action as an input, since another controller may have had its way.
    """

    def __init__(
        self,
        agent: Agent,
        spec: Spec,
        instruments: Instruments | None = None,
        *,
        applied_action: bool = False,
    ) -> None:
        super().__init__()
        self.agent, self.spec, self.applied_action = agent, spec, applied_action
        self.probe, self.monitor = probe, monitor = instruments or Instruments()
        initial = agent.initial_state(1, torch.device("cpu"))
        self.initial = {name: each.detach() for name, each in initial.items()}
        self.sizes = [1, spec.observation_size, spec.action_size]
        self.sizes += [value.numel() for value in self.initial.values()] + [1] * bool(probe)
        self.sizes += [part.shape[1] for part in monitor.initial_state(1)] if monitor else []

    def example_inputs(self, batch: int) -> dict[str, Tensor]:
        """Zeros for every input, in order and under its name."""
        inputs = {}
        for name in ("observation", "arrival"):
            for field in self.spec.observation_fields:
                dtype = torch.float64 if field.offset else RAW_TYPES.get(field.kind, torch.float32)
                inputs[_named(name, field)] = torch.zeros(batch, *field.raw_shape, dtype=dtype)
        for field in self.spec.actions.fields * self.applied_action:
            dtype = torch.int64 if field.groups else torch.float32
            inputs[_named("applied_action", field)] = torch.zeros(batch, *field.raw_shape, dtype=dtype)
        if self.spec.has_action_mask:
            inputs["action_mask"] = torch.ones(batch, sum(self.spec.actions.groups), dtype=torch.bool)
        if not self.spec.hide_reward:
            inputs["reward"] = torch.zeros(batch)
        return inputs | {
            "episode_start": torch.zeros(batch, dtype=torch.bool),
            "noise": torch.zeros(batch, max(1, self.agent.noise_size)),
            "memory": torch.zeros(batch, sum(self.sizes)),
        }

    def output_names(self) -> list[str]:
        actions = [_named("action", field) for field in self.spec.actions.fields]
        beliefs = [f"belief.{name}" for name in self.agent.belief(self.initial)]
        fields = self.spec.task_fields if self.probe else ()
        estimates = [f"task_estimate.{name}.{part}" for part in ("mean", "std") for name, _ in fields]
        return [*actions, "next_memory", *beliefs, *estimates, *["out_of_range"] * bool(self.monitor)]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *raw, episode_start, noise, memory = inputs
        agent, spec, count = self.agent, self.spec, len(self.spec.observation_fields)
        reward = torch.zeros_like(memory[:, 0]) if spec.hide_reward else raw.pop()
        observation = spec.observations.join(raw[:count], check=False)
        arrival = spec.observations.join(raw[count : 2 * count], check=False)
        mask = pad(raw[-1].float(), (spec.actions.numbers, 0), value=1.0) if spec.has_action_mask else None
        acted, last_observation, last_action, *parts = memory.split(self.sizes, 1)
        stored = zip(self.initial.items(), parts, strict=False)
        before = {name: part.reshape(-1, *like.shape[1:]).to(like.dtype) for (name, like), part in stored}
        steps = parts[len(before) :][: bool(self.probe)]
        if self.applied_action:
            applied = spec.actions.join(raw[2 * count :][: len(spec.actions.fields)], check=False)
            last_action = applied.where(applied.isfinite(), last_action)
        is_read = observation.isfinite()
        observation, is_whole = observation.where(is_read, last_observation), is_read.all(1, keepdim=True)
        has_arrived = (
            arrival.isfinite().all(1) if spec.hide_reward else arrival.isfinite().all(1) & reward.isfinite()
        )
        has_acted, is_sound = acted[:, 0] > 0, (acted[:, 0] == SOUND) & has_arrived
        last, starts = Experience(last_observation, last_action, reward, arrival), episode_start | ~has_acted

        _, state, action = advance(
            agent,
            spec,
            before,
            observation,
            last=last if self.initial else None,
            carry=lambda state: select_rows(has_acted, if_sound(is_sound, state, before), self.initial),
            starts=starts,
            noise=noise[:, : agent.noise_size],
            mask=mask,
        )
        kept = [state[name].reshape(-1, like.numel()).float() for name, like in self.initial.items()]
        kept += [count + 1 for count in steps]
        flags = []
        if monitor := self.monitor:
            watch = monitor.observe(Watch(*parts[-len(Watch._fields) :]), last, is_sound)
            watch = monitor.start_episode(watch, starts)
            kept += watch
            flags = [monitor.out_of_range(watch) | ~is_whole[:, 0] | (has_acted & ~has_arrived)]
        next_memory = torch.cat([torch.where(is_whole, SOUND, HELD), observation, action, *kept], 1)
        beliefs = [value.clone() for value in agent.belief(state).values()]
        parts = self.probe(knowledge(agent, state), steps[0][:, 0]) if self.probe else ()
        estimates = [value for part in parts for value in spec.split_task(part).values()]
        return *spec.actions.split(action), next_memory, *beliefs, *estimates, *flags
