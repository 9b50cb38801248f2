"""Recurrent off-policy RL, with one memory for the actor and one for the critic (Ni et al., 2022)."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from lightmeta import checks
from lightmeta.agents.recurrent import RecurrentAgent
from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import spread_over
from lightmeta.methods.actor_critic import ActorCriticMethod
from lightmeta.methods.base import Metrics
from lightmeta.nn import Evidence, GRUEncoder, HistoryEncoder, polyak_update
from lightmeta.nn.images import seen_spec
from lightmeta.spec import Spec, Steps, Transitions


class RecurrentSAC(ActorCriticMethod):
    """SAC on whole trials. The actor and the critic each have an encoder, which only their own loss trains.

    A batch's features are the actor's, followed by the critic's. The critic trains the image encoder.

    Args:
        encoder: The form of both encoders; by default a ``GRUEncoder``.
        batch_size: The steps encoded in one update, summed over the devices and rounded up to whole trials.
        learned_steps: How many of those the losses are taken on, summed over the devices.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: HistoryEncoder | None = None,
        batch_size: int = 1920,
        learned_steps: int = 512,
        updates_per_step: float = 0.02,
        **kwargs: Any,
    ) -> None:
        checks.instance_of(HistoryEncoder, encoder=encoder)
        checks.positive(batch_size=batch_size, learned_steps=learned_steps)
        seen = seen_spec(spec, kwargs.get("image_encoder"))
        actor_encoder, critic_encoder = ((encoder or GRUEncoder()).built(seen) for _ in range(2))
        super().__init__(
            spec,
            extra_features=RecurrentAgent.extra_features(actor_encoder.size),
            updates_per_step=updates_per_step,
            **kwargs,
        )
        if not self._policy_learns:
            raise ConfigError("policy has no weights, so nothing would train its memory. Set it to null.")
        self.actor_encoder, self.critic_encoder = actor_encoder, critic_encoder
        self.target_encoder = copy.deepcopy(critic_encoder).requires_grad_(False)
        self.batch_size, self.learned_steps = batch_size, learned_steps

    def agent(self) -> RecurrentAgent:
        perception = self.perception
        return RecurrentAgent(
            self.spec, self.actor_encoder, self.policy, self.normalizer, perception, perception
        )

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | {"actor_encoder": self.policy_learning_rate}

    def update(self) -> Metrics:
        trials = self.replay.sample_trials(
            self.per_device(math.ceil(self.batch_size / self.replay.trial_steps))
        )
        steps = spread_over(trials.valid.flatten(), self.per_device(self.learned_steps))
        return self.learn(self.encode(trials, steps))

    def encode(self, trials: Steps, steps: Tensor) -> Transitions:
        """The ``steps [n]`` of the flattened ``trials [trials, time]``, each after its stored history."""
        evidence, agent = self.perception.evidence(trials, self.normalizer), self.agent()
        # Without a summary, these hold the observation and the clock.
        plain = agent.transitions(
            trials, trials.reward.new_zeros(len(trials.valid), trials.valid.shape[1] + 1, 0)
        )
        plain = plain.map(lambda column: column.flatten(0, 1).index_select(0, steps))
        plain = self.perception.encode_transitions(plain)
        # Each trial has one more summary than steps.
        before = steps + steps // trials.valid.shape[1]
        actor = self.actor_encoder(Evidence(*(each.detach() for each in evidence))).flatten(0, 1)
        critic, target = (each(evidence).flatten(0, 1) for each in (self.critic_encoder, self.target_encoder))
        now = [
            *(plain.features.detach(), actor.index_select(0, before)),
            *(plain.features, critic.index_select(0, before)),
        ]
        then = [plain.next_features, actor.detach()[before + 1], plain.next_features, target[before + 1]]
        return plain._replace(features=torch.cat(now, -1), next_features=torch.cat(then, -1))

    def policy_input(self, features: Tensor) -> Tensor:
        return features.chunk(2, -1)[0]

    def critic_input(self, features: Tensor) -> Tensor:
        return features.chunk(2, -1)[1]

    def move_targets(self) -> None:
        super().move_targets()
        polyak_update(self.target_encoder, self.critic_encoder, self.target_rate)
