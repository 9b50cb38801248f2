"""Agents that update their memory at every step."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightmeta.agents.base import PolicyAgent, State
from lightmeta.functional import episode_clock
from lightmeta.functional.sequences import clock_features, with_final
from lightmeta.nn import Actor, BeliefVAE, HistoryEncoder, Normalizer, Policy
from lightmeta.spec import Experience, Spec, Steps, Transitions


class RecurrentAgent(PolicyAgent):
    """Acts on the observation, the time within the episode, and a summary of the trial so far.

    It has no clock for the trial, so it keeps working past the episodes that it trained with.
    """

    def __init__(
        self, spec: Spec, encoder: HistoryEncoder, policy: Policy | Actor, normalizer: Normalizer
    ) -> None:
        super().__init__(policy, normalizer)
        self.spec, self.encoder = spec, encoder

    @staticmethod
    def extra_features(knowledge_size: int) -> int:
        """How many features follow the observation."""
        return 2 + knowledge_size

    def knowledge(self, summary: Tensor) -> Tensor:
        """What the policy reads of the encoder's ``summary [..., size]``."""
        return summary

    def features(self, state: State, observation: Tensor) -> Tensor:
        clock = clock_features(state["clock"].squeeze(-1), self.spec.episode_steps)
        return torch.cat([self.perceive(observation), clock, self.knowledge(state["summary"])], -1)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        clock = torch.zeros(batch_size, 1, device=device)
        return {**self.encoder.empty_memory(batch_size, device), "clock": clock}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return {**state, "clock": torch.zeros_like(state["clock"])}

    def observe(self, state: State, experience: Experience) -> State:
        memory = self.encoder.remember(state, self.normalizer.evidence(experience))
        return {**memory, "clock": state["clock"] + 1}

    def belief(self, state: State) -> dict[str, Tensor]:
        return {"summary": state["summary"]}

    def summaries(self, trials: Steps) -> Tensor:
        """The summary before each step of ``trials`` and after the last, ``[trials, time + 1, size]``."""
        return self.encoder(self.normalizer.evidence(trials))

    def transitions(self, trials: Steps, summaries: Tensor) -> Transitions:
        """``trials [trials, time]`` as this agent lives them: one long episode, across the inner resets."""
        clock = episode_clock(trials.episode_start).float().unsqueeze(-1)
        # After the last step the clock stands still: a later time has no trained value to bootstrap from.
        states = {"clock": with_final(clock, clock, trials.valid), "summary": summaries}
        features = self.features(
            states, with_final(trials.observation, trials.next_observation, trials.valid)
        )
        return Transitions(
            features[:, :-1], trials.action, trials.reward, features[:, 1:], trials.trial_terminated
        )


class BeliefAgent(RecurrentAgent):
    """VariBAD's agent. Of the past it knows the belief's mean and log-variance, standardised."""

    def __init__(self, spec: Spec, vae: BeliefVAE, policy: Policy | Actor, normalizer: Normalizer) -> None:
        super().__init__(spec, vae.encoder, policy, normalizer)
        self.vae = vae

    def _statistics(self, summary: Tensor) -> Tensor:
        belief = self.vae.belief(summary)
        return torch.cat([belief.mean, belief.variance.log()], -1)

    def knowledge(self, summary: Tensor) -> Tensor:
        return self.vae.moments(self._statistics(summary))

    def track(self, summaries: Tensor, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        """Move the standardisation towards the beliefs of ``summaries [n, size]``."""
        self.vae.moments.update(self._statistics(summaries), sum_over_devices)

    def belief(self, state: State) -> dict[str, Tensor]:
        return self.vae.belief(state["summary"])._asdict()
