"""MetaCURE's agent."""

import torch
from torch import Tensor

from lightmeta.agents.base import MASK, Agent, Experience, State, select_rows
from lightmeta.agents.posterior_sampling import PosteriorSamplingAgent
from lightmeta.functional.sequences import clock_features
from lightmeta.nn import Policy, Posterior
from lightmeta.nn.head import masking
from lightmeta.spec import Spec


class ExploreThenExploitAgent(Agent):
    """An explorer gathers the context, acting on the changing belief. An exploiter then acts on a sample.

    Args:
        episodes: How many the explorer gets. All later ones are the exploiter's, and add no context.
    """

    def __init__(
        self, spec: Spec, explorer: Policy, exploiter: PosteriorSamplingAgent, episodes: int
    ) -> None:
        super().__init__()
        self.spec, self.explorer, self.exploiter, self.episodes = spec, explorer, exploiter, episodes
        self.noise_size = exploiter.noise_size

    @staticmethod
    def extra_features(latent_size: int) -> int:
        """How many of the explorer's features follow the observation's."""
        return 3 + 2 * latent_size

    @staticmethod
    def knowledge(belief: Posterior) -> Tensor:
        """What the explorer and the meta-predictor read of a belief, ``[..., 2·latent_size]``."""
        return torch.cat([belief.mean, belief.variance.sqrt()], -1)

    def explorer_features(
        self, observation: Tensor, clock: Tensor, episode: Tensor, knowledge: Tensor
    ) -> Tensor:
        """For a perceived ``observation``, ``clock [...]`` steps into the ``episode [...]``, from 0."""
        progress = (2 * episode + 1) / self.episodes - 1
        times = [clock_features(clock, self.spec.episode_steps, self.spec.open_ended), progress.unsqueeze(-1)]
        return torch.cat([observation, *times, knowledge], -1)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        clock = torch.zeros(batch_size, device=device)
        return self.exploiter.initial_state(batch_size, device) | {"clock": clock, "episode": clock - 1}

    def start_episode(self, state: State, noise: Tensor) -> State:
        times = {"clock": torch.zeros_like(state["clock"]), "episode": state["episode"] + 1}
        return self.exploiter.start_episode(state, noise) | times

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        knowledge = self.knowledge(self.exploiter.encoder.recall(state))
        features = self.explorer_features(
            self.exploiter.perceive(observation), state["clock"], state["episode"], knowledge
        )
        return torch.where(
            (state["episode"] < self.episodes).unsqueeze(-1),
            self.explorer.act(features, deterministic=deterministic, **masking(state.get(MASK))),
            self.exploiter.act(state, observation, deterministic=deterministic),
        )

    def observe(self, state: State, experience: Experience) -> State:
        state = select_rows(
            state["episode"] < self.episodes, self.exploiter.observe(state, experience), state
        )
        return state | {"clock": state["clock"] + 1}

    def belief(self, state: State) -> dict[str, Tensor]:
        return self.exploiter.belief(state)
