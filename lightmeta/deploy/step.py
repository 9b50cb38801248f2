"""An agent as one pure function of raw tensors, which is the form that exporters need."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta.agents.base import Agent, State
from lightmeta.agents.probing import knowledge
from lightmeta.agents.stepping import advance, select_rows
from lightmeta.nn.inference.probe import TaskProbe
from lightmeta.spaces import Field
from lightmeta.spec import Experience, Spec

# All other fields are given as float32.
RAW_TYPES = {"discrete": torch.int64, "image": torch.uint8}
# The memory's first number, once the agent has acted: on a whole observation, or on one that was held.
SOUND, HELD = 1.0, 2.0
CLOCKS = {"clock"}


def _named(prefix: str, field: Field) -> str:
    return prefix if field.name is None else f"{prefix}.{field.name}"


class AgentStep(nn.Module):
    """Learns what the last action led to, and chooses the next, greedily.

    The memory is one tensor ``[batch, n]``: the agent's state, its last observation and action,
    whether it has acted at all and, for a probe, how often. So zeros begin a trial.

    A model cannot raise. So it acts on the last finite value of a reading that is NaN or infinite, and learns
    nothing from a step that held one.
    """

    def __init__(self, agent: Agent, spec: Spec, probe: TaskProbe | None = None) -> None:
        super().__init__()
        self.agent, self.spec, self.probe = agent, spec, probe
        initial = agent.initial_state(1, torch.device("cpu"))
        self.initial = {name: each.detach() for name, each in initial.items()}
        self.sizes = [1, spec.observation_size, spec.action_size]
        self.sizes += [value.numel() for value in self.initial.values()] + [1] * bool(probe)

    def example_inputs(self, batch: int) -> dict[str, Tensor]:
        """Zeros for every input, in order and under its name."""
        inputs = {}
        for name in ("observation", "arrival"):
            for field in self.spec.observation_fields:
                dtype = torch.float64 if field.offset else RAW_TYPES.get(field.kind, torch.float32)
                inputs[_named(name, field)] = torch.zeros(batch, *field.raw_shape, dtype=dtype)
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
        return [*actions, "next_memory", *beliefs, *estimates]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *raw, episode_start, noise, memory = inputs
        agent, spec, count = self.agent, self.spec, len(self.spec.observation_fields)
        reward = torch.zeros_like(memory[:, 0]) if spec.hide_reward else raw.pop()
        observation = spec.observations.join(raw[:count], check=False)
        arrival = spec.observations.join(raw[count : 2 * count], check=False)
        mask = pad(raw[-1].float(), (spec.actions.numbers, 0), value=1.0) if spec.has_action_mask else None
        acted, *parts = memory.split(self.sizes, 1)
        steps = [parts.pop()] if self.probe else []
        stored = zip(self.initial.items(), parts[2:], strict=True)
        before = {name: part.reshape(-1, *like.shape[1:]).to(like.dtype) for (name, like), part in stored}
        is_read = observation.isfinite()
        observation = observation.where(is_read, parts[0])
        is_sound = (acted[:, 0] == SOUND) & arrival.isfinite().all(1) & reward.isfinite()

        def learned(state: State) -> State:
            """Time passes also in a step that teaches nothing."""
            return select_rows(
                is_sound, state, before | {name: state[name] for name in state.keys() & CLOCKS}
            )

        _, state, action = advance(
            agent,
            spec,
            before,
            observation,
            last=Experience(parts[0], parts[1], reward, arrival) if self.initial else None,
            carry=lambda state: select_rows(acted[:, 0] > 0, learned(state), self.initial),
            starts=episode_start | (acted[:, 0] == 0),
            noise=noise[:, : agent.noise_size],
            mask=mask,
        )
        kept = [state[name].reshape(-1, like.numel()).float() for name, like in self.initial.items()]
        kept += [count + 1 for count in steps]
        next_memory = torch.cat(
            [torch.where(is_read.all(1, keepdim=True), SOUND, HELD), observation, action, *kept], 1
        )
        beliefs = [value.clone() for value in agent.belief(state).values()]
        parts = self.probe(knowledge(agent, state), steps[0][:, 0]) if self.probe else ()
        estimates = [value for part in parts for value in spec.split_task(part).values()]
        return *spec.actions.split(action), next_memory, *beliefs, *estimates
