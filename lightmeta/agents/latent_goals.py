"""Agents that reach goals in a VAE's latent space."""

import torch
from torch import Tensor

from lightmeta.agents.base import PolicyAgent, RandomAgent, State
from lightmeta.functional.likelihood import draw_by_weight
from lightmeta.nn import FrameVAE, Policy
from lightmeta.nn.inputs.goal_space import state_fields, waves
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.spec import Experience, Spec

WANDER_STICKINESS = 0.8


class LatentGoalAgent(PolicyAgent):
    """Heads for the code of the env's ``desired_goal``."""

    policy: Policy

    def __init__(
        self, spec: Spec, vae: FrameVAE, policy: Policy, normalizer: Normalizer, octaves: int
    ) -> None:
        super().__init__(policy, normalizer)
        self.spec, self.vae, self.octaves = spec, vae, octaves

    def numbers(self, observation: Tensor) -> Tensor:
        """The normalised parts of a raw observation that are neither a goal nor an image."""
        numbers = self.normalizer.observation(observation[..., : self.spec.vector_size])
        parts = [numbers[..., self.spec.columns(field.name)] for field in state_fields(self.spec)]
        return torch.cat(parts, -1) if parts else numbers[..., :0]

    def joined(self, numbers: Tensor, context: Tensor, code: Tensor, goal: Tensor) -> Tensor:
        """What the policy and the critic read."""
        both = torch.cat([code, goal], -1)
        return torch.cat([numbers, context, both, goal - code, waves(both, self.octaves)], -1)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        sizes = dict.fromkeys(["code", "goal"], self.vae.latent_size)
        sizes |= {"context": self.vae.context_size, "memory": self.vae.memory_size, "clock": 1}
        return {name: torch.zeros(batch_size, size, device=device) for name, size in sizes.items() if size}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return {name: torch.zeros_like(value) for name, value in state.items()}

    def goal(self, state: State, observation: Tensor, context: Tensor) -> Tensor:
        """z_g. A lone frame is a sequence of one."""
        return self.vae.codes(observation[:, None, self.spec.columns("desired_goal")], context)[0][:, 0]

    def see(self, state: State, observation: Tensor) -> State:
        frame = observation[:, self.spec.columns("achieved_goal")]
        context = self.vae.context(frame)
        if "context" in state:
            context = torch.where(state["clock"] > 0, state["context"], context)
        codes, memory = self.vae.codes(frame.unsqueeze(1), context, state.get("memory"))
        seen = {"code": codes[:, 0], "goal": self.goal(state, observation, context), "context": context}
        seen |= {"memory": memory, "clock": state["clock"] + 1}
        return {name: seen.get(name, value) for name, value in state.items()}

    def features(self, state: State, observation: Tensor) -> Tensor:
        context = state.get("context", observation[:, :0])
        return self.joined(self.numbers(observation), context, state["code"], state["goal"])

    def belief(self, state: State) -> dict[str, Tensor]:
        return {name: state[name] for name in ("code", "goal")}


class GoalSettingAgent(LatentGoalAgent):
    """Acts as ``agent`` does, but ignores the env's goal, and draws its own for each episode.

    Args:
        proposals: Codes ``[n, latent_size]`` and their weights ``[n]``. Without them it draws from the prior.
        wander_steps: How many of an episode's last steps leave the goal, by sticky random actions.
    """

    def __init__(
        self, agent: LatentGoalAgent, proposals: tuple[Tensor, Tensor] | None, wander_steps: int
    ) -> None:
        super().__init__(agent.spec, agent.vae, agent.policy, agent.normalizer, agent.octaves)
        self.proposals, self.noise_size, self.wander_steps = proposals, agent.vae.latent_size, wander_steps
        self.wanderer = RandomAgent(agent.spec, stickiness=WANDER_STICKINESS)

    def propose(self, noise: Tensor) -> Tensor:
        """A goal for each row of standard normal ``noise [batch, latent_size]``."""
        if self.proposals is None:
            return noise
        codes, weights = self.proposals
        return codes[draw_by_weight(weights, torch.special.ndtr(noise[:, 0]))]

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return super().initial_state(batch_size, device) | self.wanderer.initial_state(batch_size, device)

    def start_episode(self, state: State, noise: Tensor) -> State:
        return super().start_episode(state, noise) | {"goal": self.propose(noise)}

    def goal(self, state: State, observation: Tensor, context: Tensor) -> Tensor:
        return state["goal"]

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        purposeful = super().act(state, observation, deterministic=deterministic)
        random = self.wanderer.act(state, observation, deterministic=deterministic)
        return random.where(state["clock"] > self.spec.episode_steps - self.wander_steps, purposeful)

    def observe(self, state: State, experience: Experience) -> State:
        return state | self.wanderer.observe(state, experience)
