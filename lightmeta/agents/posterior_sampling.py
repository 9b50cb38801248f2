"""PEARL's agent."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightmeta.agents.base import Experience, PolicyAgent, State
from lightmeta.nn import ContextEncoder, Normalizer, Perception, Policy, StepLatent

# Sets the step latent's memory apart from the task encoder's.
_STEP = "step_"


class PosteriorSamplingAgent(PolicyAgent):
    """Draws a task from its posterior before each episode, and acts as if that were the real one.

    Args:
        describe: Turns raw experience into the transition that the encoders read.
    """

    def __init__(
        self,
        encoder: ContextEncoder,
        step_latent: StepLatent | None,
        policy: Policy,
        normalizer: Normalizer,
        perception: Perception,
        describe: Callable[[Experience], Tensor],
    ) -> None:
        super().__init__(policy, normalizer, perception)
        self.encoder, self.step_latent, self.describe = encoder, step_latent, describe
        self.noise_size = encoder.latent.noise_size + (step_latent.latent.noise_size if step_latent else 0)
        self.needs_task = encoder.needs_task

    @torch.no_grad()
    def initial_state(self, batch_size: int, device: torch.device) -> State:
        latent = torch.zeros(batch_size, self.encoder.latent.size, device=device)
        step_memory = self._start_step_latent(latent.new_zeros(batch_size, self.noise_size))
        return {**self.encoder.empty_memory(batch_size, device), **step_memory, "latent": latent}

    def tell_task(self, state: State, task: Tensor) -> State:
        return state | self.encoder.remember(state, self.normalizer.task(task))

    def start_episode(self, state: State, noise: Tensor) -> State:
        latent = self.encoder.recall(state).sample(noise[:, : self.encoder.latent.noise_size])
        return {**state, **self._start_step_latent(noise), "latent": latent}

    def _start_step_latent(self, noise: Tensor) -> State:
        if self.step_latent is None:
            return {}
        memory = self.step_latent.start(noise[:, self.encoder.latent.noise_size :])
        return {_STEP + name: value for name, value in memory.items()}

    def features(self, state: State, observation: Tensor) -> Tensor:
        return torch.cat([self.perceive(observation), *self._latents(state).values()], -1)

    def _latents(self, state: State) -> State:
        return {name: state[name] for name in ("latent", _STEP + "latent") if name in state}

    def observe(self, state: State, experience: Experience) -> State:
        transition = self.describe(experience)
        if self.step_latent is not None:
            memory = {
                name.removeprefix(_STEP): value for name, value in state.items() if name.startswith(_STEP)
            }
            memory = self.step_latent.remember(memory, transition)
            state = state | {_STEP + name: value for name, value in memory.items()}
        return state if self.needs_task else state | self.encoder.remember(state, transition)

    def belief(self, state: State) -> dict[str, Tensor]:
        posterior = self.encoder.recall(state)
        return {"mean": posterior.mean, "variance": posterior.variance, **self._latents(state)}
