"""From raw steps to the features that the heads of a method with memory read."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta.functional.sequences import clock_features, episode_clock, with_final
from lightmeta.nn.inference.belief import BeliefVAE
from lightmeta.nn.inputs.images import Perception
from lightmeta.nn.inputs.normalizer import Normalizer, StepFeatures
from lightmeta.nn.memory.base import State
from lightmeta.nn.memory.encoders import HistoryEncoder
from lightmeta.spec import Experience, Spec, Steps, Transitions

# Bounds on one pass of an encoder: on the steps, and on the pairs of steps that attention compares.
STEPS_AT_ONCE, PAIRS_AT_ONCE = 2**17, 2**24


class Trunk(nn.Module):
    """Joins the observation, the time within the episode and a summary of the trial so far.

    It does so for whole trials and for single steps alike, with weights that its method owns. It has no clock
    for the trial, so it keeps working past the episodes that it trained with.

    Args:
        discount: The method's γ, at which an episode that terminates early gives up its remaining steps.
        clock_gain: Multiplies the features of the time.
    """

    clock_gain: Tensor | None

    def __init__(
        self,
        spec: Spec,
        normalizer: Normalizer,
        perception: Perception,
        encoder: HistoryEncoder,
        discount: float | Tensor = 0.99,
        clock_gain: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.normalizer, self.encoder, self.discount = spec, normalizer, encoder, discount
        self.perception = self.encoder_perception = perception
        self.register_buffer("clock_gain", clock_gain)

    @staticmethod
    def extra_features(summary_size: int) -> int:
        """How many features follow the observation's."""
        return 2 + summary_size

    def knowledge(self, summary: Tensor) -> Tensor:
        """What the heads read of the encoder's ``summary [..., size]``."""
        return summary

    def belief(self, summary: Tensor) -> dict[str, Tensor]:
        """What a user is shown of it."""
        return {"summary": summary}

    def forward(self, observation: Tensor, clock: Tensor, summary: Tensor) -> Tensor:
        """For a perceived ``observation [..., size]``, ``clock [..., 1]`` steps into its episode."""
        times = clock_features(clock.squeeze(-1), self.spec.episode_steps, self.spec.open_ended)
        times = times if self.clock_gain is None else times * self.clock_gain
        return torch.cat([observation, times, self.knowledge(summary)], -1)

    def step(self, memory: State, experience: Experience) -> State:
        """The encoder's ``memory`` after one raw step."""
        return self.encoder.remember(
            memory, self.encoder_perception.step_features(experience, self.normalizer)
        )

    def summaries(self, trials: Steps, *start: Tensor) -> Tensor:
        """The summary before each step of ``trials`` and after the last, ``[trials, time + 1, size]``."""
        return self.encoder(self.encoder_perception.step_features(trials, self.normalizer), *start)

    def transitions(
        self,
        trials: Steps,
        summaries: Tensor,
        clock: Tensor | None = None,
        *,
        longest: int | Tensor | None = None,
        seen: StepFeatures | None = None,
    ) -> Transitions:
        """``trials [trials, time]`` as an agent lives them: one long episode, across the inner resets.

        Unless the steps were already ``seen``, pixels stay in the features, for ``Perception.encode``. A
        window of a trial needs its ``clock``. ``terminated`` is ``Steps.ending``.
        """
        clock = (episode_clock(trials.episode_start) if clock is None else clock).float().unsqueeze(-1)
        valid = trials.valid
        steps = seen or trials
        observation = with_final(steps.observation, steps.next_observation, valid)
        observation = observation if seen else self.normalizer.observation(observation)
        # After the last step the clock stands still: a later time has no trained value to bootstrap from.
        features = self(observation, with_final(clock, clock, valid), summaries)
        batch = Transitions.of(trials, features[:, :-1], features[:, 1:])
        if batch.mask is not None and batch.next_mask is not None:
            batch = batch._replace(next_mask=with_final(batch.mask, batch.next_mask, valid)[:, 1:])
        return batch._replace(terminated=trials.ending(clock.squeeze(-1), self.discount, longest))

    def with_own_arrivals(self, batch: Transitions, trials: Steps) -> Transitions:
        """Within an episode, s′ is where its own step led, even if the next step starts elsewhere."""
        resets = pad(trials.episode_start[:, 1:], (0, 1)).bool().unsqueeze(-1)
        arrival = self.normalizer.observation(trials.next_observation)
        following, rest = batch.next_features.tensor_split([arrival.shape[-1]], -1)
        if batch.next_mask is not None and trials.next_action_mask is not None:
            batch = batch._replace(next_mask=batch.next_mask.where(resets, trials.next_action_mask))
        return batch._replace(next_features=torch.cat([following.where(resets, arrival), rest], -1))

    @torch.no_grad()
    def stored_summaries(self, trials: Steps) -> Tensor:
        """``summaries`` without gradient, a few trials at a time, so that long ones fit in memory."""
        count, steps = trials.valid.shape
        size = max(1, STEPS_AT_ONCE // steps if self.encoder.can_resume else PAIRS_AT_ONCE // steps**2)
        return torch.cat([self.summaries(trials[first : first + size]) for first in range(0, count, size)])


class BeliefTrunk(Trunk):
    """VariBAD's. Of the past it gives the belief's mean and log-variance, standardised."""

    def __init__(
        self, spec: Spec, normalizer: Normalizer, perception: Perception, vae: BeliefVAE, discount: float
    ) -> None:
        super().__init__(spec, normalizer, perception, vae.encoder, discount)
        self.vae, self.encoder_perception = vae, vae.perception

    def _statistics(self, summary: Tensor) -> Tensor:
        belief = self.vae.belief(summary)
        return torch.cat([belief.mean, belief.variance.log()], -1)

    def knowledge(self, summary: Tensor) -> Tensor:
        return self.vae.moments(self._statistics(summary))

    def belief(self, summary: Tensor) -> dict[str, Tensor]:
        return self.vae.belief(summary)._asdict()

    def tracked_summaries(self, trials: Steps, sum_over_devices: Callable[[Tensor], Tensor]) -> Tensor:
        """``stored_summaries``, towards whose beliefs the standardisation moves."""
        summaries = self.stored_summaries(trials)
        self.vae.moments.update(self._statistics(summaries[:, :-1][trials.valid.bool()]), sum_over_devices)
        return summaries
