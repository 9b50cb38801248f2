"""Exploration that does not depend on what an agent believes."""

import torch
from torch import Tensor

from lightmeta.agents.base import Agent, RandomAgent, State
from lightmeta.spec import Experience, Spec


class StrayingAgent(Agent):
    """Takes a random action with the chance ε, and otherwise ``agent``'s.

    Each trial draws its own ε, log-uniformly from ``least`` to ``most``. So some trials roam, and others show
    what follows from making no mistake.
    """

    def __init__(self, agent: Agent, spec: Spec, least: float, most: float) -> None:
        super().__init__()
        self.agent, self.random, self.least, self.most = agent, RandomAgent(spec), least, most
        self.noise_size = agent.noise_size

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        chance = self.least * (self.most / self.least) ** torch.rand(batch_size, 1, device=device)
        return self.agent.initial_state(batch_size, device) | {"chance": chance}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return state | self.agent.start_episode(state, noise)

    def see(self, state: State, observation: Tensor) -> State:
        return state | self.agent.see(state, observation)

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        random, own = (
            each.act(state, observation, deterministic=deterministic) for each in (self.random, self.agent)
        )
        return random.where(torch.rand_like(state["chance"]) < state["chance"], own)

    def observe(self, state: State, experience: Experience) -> State:
        return state | self.agent.observe(state, experience)
