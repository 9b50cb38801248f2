"""VariBAD with an off-policy learner, as in BOReL's online phase (Dorfman et al., 2021)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightmeta.agents import RecurrentAgent
from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.methods.base import Metrics
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.methods.varibad import vae_update
from lightmeta.nn import BeliefVAE
from lightmeta.nn.inference.decoders import RewardDecoder
from lightmeta.nn.trunk import BeliefTrunk
from lightmeta.replay.working_set import WorkingSet
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions

# Long trials are encoded in smaller numbers, so that a round holds about this many steps at most.
MOST_ENCODED = 2**18


class OffPolicyVariBAD(ActorCriticMethod):
    """SAC, or DQN with an ``EpsilonGreedyPolicy``, on the observation and the belief q_t of a VAE.

    Replay holds no beliefs. Each round draws trials from it, encodes them, makes the RL updates on those,
    and only then moves the VAE, so every belief that an update reads is the current encoder's.

    Args:
        vae: By default a ``BeliefVAE``.
        vae_learning_rate: The VAE's own rate.
        vae_batch_size: The trials in one VAE update, summed over the devices.
        vae_updates_per_step: VAE updates for each environment step, the warm-up's included.
        batch_size: The steps in one RL update, summed over the devices.
        encoded_trials: The trials that one round's RL updates draw from, summed over the devices.
        belief_reward_samples: Above 0, the critic learns from the reward that q_t expects, averaged over
            this many samples of z, in place of the reward that the step earned.
        updates_per_step: RL updates for each environment step. At SAC's one, the VAE is left far behind.
        normalize_observations: Standardise what the networks read, by running statistics.
    """

    encoded: WorkingSet
    accepts_jumps = True
    without_memory: ClassVar = {"vae.encoder": "lightmeta.nn.NoMemory"}

    def __init__(
        self,
        spec: Spec,
        *,
        vae: BeliefVAE | None = None,
        vae_learning_rate: float | None = None,
        vae_batch_size: int = 32,
        vae_updates_per_step: float = 0.005,
        batch_size: int = 256,
        encoded_trials: int = 256,
        belief_reward_samples: int = 0,
        updates_per_step: float = 0.05,
        normalize_observations: bool = True,
        **kwargs: Any,
    ) -> None:
        checks.instance_of(BeliefVAE, vae=vae)
        checks.positive(vae_learning_rate=vae_learning_rate, vae_batch_size=vae_batch_size)
        checks.positive(batch_size=batch_size, encoded_trials=encoded_trials)
        checks.non_negative(
            vae_updates_per_step=vae_updates_per_step, belief_reward_samples=belief_reward_samples
        )
        vae = vae or self._chosen("vae", BeliefVAE())
        extra_features = BeliefTrunk.extra_features(2 * vae.latent_size)
        super().__init__(
            spec,
            extra_features=extra_features,
            updates_per_step=updates_per_step,
            normalize_observations=normalize_observations,
            **kwargs,
        )
        self.vae = vae.seeing(kwargs.get("image_encoder")).built(spec)
        self.summary_size = self.vae.encoder.size
        if belief_reward_samples and not self.vae.decoder(RewardDecoder):
            raise ConfigError("belief_reward_samples needs a reward decoder among the VAE's decoders.")
        self.vae_learning_rate, self.vae_batch_size = vae_learning_rate, vae_batch_size
        self.vae_updates_per_step, self.belief_reward_samples = vae_updates_per_step, belief_reward_samples
        self.batch_size, self.encoded_trials = batch_size, encoded_trials

    @property
    def trunk(self) -> BeliefTrunk:
        return BeliefTrunk(self.spec, self.normalizer, self.perception, self.vae, self.discount)

    def agent(self) -> RecurrentAgent:
        return RecurrentAgent(self.policy, self.trunk)

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | {"vae": self.vae_learning_rate}

    def create_stores(self) -> None:
        super().create_stores()
        self.encoded = WorkingSet(self.device)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        if self.env_steps <= self.warmup_steps:
            return
        count = min(self.per_device(self.encoded_trials), math.ceil(MOST_ENCODED / self.replay.trial_steps))
        stored = self.replay.sample_trials(count)
        summaries = self.trunk.tracked_summaries(stored, self.sum_over_devices)
        self.encoded.fill_valid(self.belief_transitions(stored, summaries)._asdict(), stored.valid)

    def belief_transitions(self, trials: Steps, summaries: Tensor) -> Transitions:
        """``trials [trials, time]`` between hyper-states (s, q), given the encoder's ``summaries``."""
        transitions = self.trunk.transitions(trials, summaries)
        transitions = self.trunk.with_own_arrivals(transitions, trials)
        if not self.belief_reward_samples:
            return transitions
        return transitions._replace(reward=self.belief_reward(trials, self.vae.belief(summaries[:, :-1])))

    def belief_reward(self, trials: Steps, beliefs: Gaussian) -> Tensor:
        """E_{z ~ q_t} R(step t | z), ``[trials, time]``, for the belief held before each step."""
        decoder, count = self.vae.decoder(RewardDecoder), self.belief_reward_samples
        assert decoder is not None
        rewards = [decoder.expected_reward(beliefs.sample(), trials, self.normalizer) for _ in range(count)]
        return torch.stack(rewards).mean(0)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        vae_updates = self.updates_due(new_steps, self.vae_updates_per_step)
        return super().plan_updates(new_steps, new_trials) | {"update_vae": vae_updates}

    def update(self) -> Metrics:
        batch = Transitions(**self.encoded.next_minibatch(self.per_device(self.batch_size)))
        return self.learn(self.perception.encode_transitions(batch))

    def update_vae(self) -> Metrics:
        return vae_update(self, self.vae, self.replay.sample_trials(self.per_device(self.vae_batch_size)))
