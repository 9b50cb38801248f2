"""PEARL's agent."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightmeta.agents.base import Experience, PolicyAgent, State
from lightmeta.nn import ContextEncoder, Normalizer, Perception, Policy
from lightmeta.spec import Spec


class PosteriorSamplingAgent(PolicyAgent):
    """Draws a task from its posterior before each episode, and acts as if that were the real one.

    Args:
        describe: Turns raw experience into the transition that the encoder reads.
    """

    def __init__(
        self,
        spec: Spec,
        encoder: ContextEncoder,
        policy: Policy,
        normalizer: Normalizer,
        perception: Perception,
        *,
        describe: Callable[[Experience], Tensor],
        transition_size: int,
        latent_size: int,
    ) -> None:
        super().__init__(policy, normalizer, perception)
        self.encoder, self.describe = encoder, describe
        self.context_shape = (spec.trial_steps, transition_size)
        self.latent_size = latent_size
        self.noise_size = latent_size if encoder.stochastic else 0

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        memory = self.encoder.empty_memory(
            torch.zeros((), device=device).expand(batch_size, *self.context_shape)
        )
        return {**memory, "latent": torch.zeros(batch_size, self.latent_size, device=device)}

    def start_episode(self, state: State, noise: Tensor) -> State:
        posterior = self.encoder.recall(state)
        return {**state, "latent": posterior.sample(noise) if self.encoder.stochastic else posterior.mean}

    def features(self, state: State, observation: Tensor) -> Tensor:
        return torch.cat([self.perceive(observation), state["latent"]], -1)

    def observe(self, state: State, experience: Experience) -> State:
        return {**state, **self.encoder.remember(state, self.describe(experience))}

    def belief(self, state: State) -> dict[str, Tensor]:
        return {**self.encoder.recall(state)._asdict(), "latent": state["latent"]}
