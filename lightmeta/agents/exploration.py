"""Exploration that does not depend on what an agent believes."""

import torch
from torch import Tensor

from lightmeta.agents.base import Agent, RandomAgent, State
from lightmeta.errors import ConfigError
from lightmeta.nn import Part
from lightmeta.settings import checks
from lightmeta.spec import Experience, Spec


class Exploration(Part):
    """The base of an off-policy method's ``exploration``."""

    def build(self, spec: Spec) -> None:
        self.spec = spec

    def around(self, agent: Agent, trial_steps: int) -> Agent:
        """What gathers training trials, of up to so many steps, in the place of the method's ``agent``."""
        raise NotImplementedError


class EpsilonZGreedy(Exploration):
    """With the chance ε it turns to a random action, and holds that for a while (Dabney et al., 2021).

    Each trial draws its own ε, log-uniformly. So some trials roam, and others show what follows from making
    no mistake.

    Args:
        epsilon: The greatest ε. The least makes one turn in four trials.
        stickiness: The chance of holding the action for one more step.
    """

    def __init__(self, *, epsilon: float = 0.05, stickiness: float = 0.85) -> None:
        super().__init__()
        checks.fraction(epsilon=epsilon, stickiness=stickiness)
        if not epsilon:
            raise ConfigError("epsilon must be above 0. To do without, set exploration to null.")
        self.epsilon, self.stickiness = epsilon, stickiness

    def around(self, agent: Agent, trial_steps: int) -> Agent:
        least = min(self.epsilon, 0.25 / max(1, trial_steps))
        return StrayingAgent(agent, self.spec, least, self.epsilon, self.stickiness)


class StrayingAgent(Agent):
    """``agent`` under ``EpsilonZGreedy``, with an ε from ``least`` to ``most``."""

    is_replayable = True

    def __init__(self, agent: Agent, spec: Spec, least: float, most: float, stickiness: float) -> None:
        super().__init__()
        self.agent, self.random, self.least, self.most = agent, RandomAgent(spec), least, most
        self.noise_size, self.needs_task, self.stickiness = agent.noise_size, agent.needs_task, stickiness

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        chance = self.least * (self.most / self.least) ** torch.rand(batch_size, 1, device=device)
        held = chance.new_zeros(batch_size, self.random.spec.action_size)
        own = {"stray_chance": chance, "strays": torch.zeros_like(chance), "stray_action": held}
        return self.agent.initial_state(batch_size, device) | own

    def tell_task(self, state: State, task: Tensor) -> State:
        return state | self.agent.tell_task(state, task)

    def start_episode(self, state: State, noise: Tensor) -> State:
        return state | self.agent.start_episode(state, noise) | {"strays": torch.zeros_like(state["strays"])}

    def see(self, state: State, observation: Tensor) -> State:
        chance = state["stray_chance"]
        holds = torch.rand_like(chance) < self.stickiness * state["strays"]
        action = state["stray_action"].where(holds, self.random.act(state, observation, deterministic=False))
        strays = (holds | (torch.rand_like(chance) < chance)).float()
        return state | self.agent.see(state, observation) | {"strays": strays, "stray_action": action}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        own = self.agent.act(state, observation, deterministic=deterministic)
        return state["stray_action"].where(state["strays"] > 0, own)

    def observe(self, state: State, experience: Experience) -> State:
        return state | self.agent.observe(state, experience)


class DisturbedAgent(Agent):
    """``agent``'s best action, with a load on its numbers that jumps about once in ``steps``.

    Args:
        deviation: That of the load.
    """

    def __init__(self, agent: Agent, spec: Spec, deviation: float, steps: float) -> None:
        super().__init__()
        self.agent, self.numbers, self.noise_size = agent, spec.actions.numbers, agent.noise_size
        self.deviation, self.steps = deviation, steps

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        load = self.deviation * torch.randn(batch_size, self.numbers, device=device)
        return self.agent.initial_state(batch_size, device) | {"load": load}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return state | self.agent.start_episode(state, noise)

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        numbers, choices = self.agent.act(state, observation, deterministic=True).tensor_split(
            [self.numbers], -1
        )
        return torch.cat([(numbers + state["load"]).clamp(-1, 1), choices], -1)

    def observe(self, state: State, experience: Experience) -> State:
        load = state["load"]
        load = load.where(torch.rand_like(load) * self.steps > 1, self.deviation * torch.randn_like(load))
        return state | self.agent.observe(state, experience) | {"load": load}
