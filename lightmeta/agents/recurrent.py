"""Agents that update their memory at every step."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightmeta.agents.base import PolicyAgent, State
from lightmeta.functional import episode_clock
from lightmeta.functional.sequences import clock_features, with_final
from lightmeta.nn import Actor, BeliefVAE, GRUEncoder, HistoryEncoder, Normalizer, Perception, Policy
from lightmeta.spec import Experience, Spec, Steps, Transitions

# Bounds on one pass of an encoder: on the steps, and on the pairs of steps that attention compares.
STEPS_AT_ONCE, PAIRS_AT_ONCE = 2**17, 2**24


class RecurrentAgent(PolicyAgent):
    """Acts on the observation, the time within the episode, and a summary of the trial so far.

    It has no clock for the trial, so it keeps working past the episodes that it trained with.

    Args:
        perception: How the policy reads an observation.
        encoder_perception: How the encoder does.
    """

    def __init__(
        self,
        spec: Spec,
        encoder: HistoryEncoder,
        policy: Policy | Actor,
        normalizer: Normalizer,
        perception: Perception,
        encoder_perception: Perception,
    ) -> None:
        super().__init__(policy, normalizer, perception)
        self.spec, self.encoder, self.encoder_perception = spec, encoder, encoder_perception

    @staticmethod
    def extra_features(knowledge_size: int) -> int:
        """How many features follow the observation."""
        return 2 + knowledge_size

    def knowledge(self, summary: Tensor) -> Tensor:
        """What the policy reads of the encoder's ``summary [..., size]``."""
        return summary

    def features(self, state: State, observation: Tensor) -> Tensor:
        return self._joined(self.perceive(observation), state["clock"], state["summary"])

    def _joined(self, observation: Tensor, clock: Tensor, summary: Tensor) -> Tensor:
        times = clock_features(clock.squeeze(-1), self.spec.episode_steps, self.spec.open_ended)
        return torch.cat([observation, times, self.knowledge(summary)], -1)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        clock = torch.zeros(batch_size, 1, device=device)
        return {**self.encoder.empty_memory(batch_size, device), "clock": clock}

    def start_episode(self, state: State, noise: Tensor) -> State:
        if self.spec.independent_episodes:
            return self.initial_state(noise.shape[0], noise.device)
        return {**state, "clock": torch.zeros_like(state["clock"])}

    def observe(self, state: State, experience: Experience) -> State:
        memory = self.encoder.remember(state, self.encoder_perception.evidence(experience, self.normalizer))
        return {**memory, "clock": state["clock"] + 1}

    def belief(self, state: State) -> dict[str, Tensor]:
        return {"summary": state["summary"]}

    def summaries(self, trials: Steps, *start: Tensor) -> Tensor:
        """The summary before each step of ``trials`` and after the last, ``[trials, time + 1, size]``."""
        return self.encoder(self.encoder_perception.evidence(trials, self.normalizer), *start)

    def transitions(self, trials: Steps, summaries: Tensor, clock: Tensor | None = None) -> Transitions:
        """``trials [trials, time]`` as this agent lives them: one long episode, across the inner resets.

        Pixels stay in the features, for ``Perception.encode``. A window of a trial needs its ``clock``.
        """
        clock, valid = (
            (episode_clock(trials.episode_start) if clock is None else clock).float().unsqueeze(-1),
            trials.valid,
        )
        observation = self.normalizer.observation(
            with_final(trials.observation, trials.next_observation, valid)
        )
        # After the last step the clock stands still: a later time has no trained value to bootstrap from.
        features = self._joined(observation, with_final(clock, clock, valid), summaries)
        batch = Transitions.of(trials, features[:, :-1], features[:, 1:])
        if batch.mask is not None and batch.next_mask is not None:
            batch = batch._replace(next_mask=with_final(batch.mask, batch.next_mask, valid)[:, 1:])
        return batch._replace(terminated=trials.trial_terminated)

    @torch.no_grad()
    def stored_summaries(self, trials: Steps) -> Tensor:
        """``summaries`` without gradient, a few trials at a time, so that long ones fit in memory."""
        count, steps = trials.valid.shape
        size = max(
            1, STEPS_AT_ONCE // steps if isinstance(self.encoder, GRUEncoder) else PAIRS_AT_ONCE // steps**2
        )
        return torch.cat([self.summaries(trials[first : first + size]) for first in range(0, count, size)])


class BeliefAgent(RecurrentAgent):
    """VariBAD's agent. Of the past it knows the belief's mean and log-variance, standardised."""

    def __init__(
        self,
        spec: Spec,
        vae: BeliefVAE,
        policy: Policy | Actor,
        normalizer: Normalizer,
        perception: Perception,
    ) -> None:
        super().__init__(spec, vae.encoder, policy, normalizer, perception, vae.perception)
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
