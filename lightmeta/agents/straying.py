"""Exploration that does not depend on what an agent believes."""

import torch
from torch import Tensor

from lightmeta.agents.base import Agent, RandomAgent, State
from lightmeta.spec import Experience, Spec


class StrayingAgent(Agent):
    """Leaves ``agent``'s path with the chance ε, and then holds one random action for a while.

    Each trial draws its own ε, log-uniformly from ``least`` to ``most``. So some trials roam, and others show
    what follows from making no mistake. Holding is εz-greedy exploration (Dabney et al., 2021).

    Args:
        stickiness: The chance of holding the action for one more step.
    """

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
