"""Recurrent off-policy RL, with one memory for the actor and one for the critic (Ni et al., 2022)."""

import copy
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightmeta.agents import RecurrentAgent
from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import spread_over
from lightmeta.methods.base import Metrics
from lightmeta.methods.sac import ActorCriticMethod
from lightmeta.nn import GRUEncoder, HistoryEncoder, Memory, Trunk, polyak_update
from lightmeta.nn.inputs.images import seen_spec
from lightmeta.nn.inputs.normalizer import StepFeatures
from lightmeta.nn.memory.encoders import history_encoder
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps, Transitions


class RecurrentSAC(ActorCriticMethod):
    """SAC on whole trials. The actor and the critic each have an encoder, which only their own loss trains.

    The critic trains the image encoder. ``auxiliary_losses`` are taken on both memories, and summed.

    Args:
        encoder: The form of both: a ``Memory``, or one with its own embedding; by default a ``GRUEncoder``.
        batch_size: The steps encoded in one update, summed over the devices and rounded up to whole trials.
        learned_steps: How many of those the losses are taken on, summed over the devices.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
    """

    shares_features = False
    without_memory: ClassVar = {"encoder": "lightmeta.nn.NoMemory"}

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: HistoryEncoder | Memory | None = None,
        batch_size: int = 1920,
        learned_steps: int = 512,
        updates_per_step: float = 0.02,
        **kwargs: Any,
    ) -> None:
        checks.positive(batch_size=batch_size, learned_steps=learned_steps)
        seen = seen_spec(spec, kwargs.get("image_encoder"))
        encoder = encoder or self._chosen("encoder", GRUEncoder())
        actor_encoder, critic_encoder = (history_encoder(encoder).built(seen) for _ in range(2))
        super().__init__(
            spec,
            extra_features=Trunk.extra_features(actor_encoder.size),
            updates_per_step=updates_per_step,
            **kwargs,
        )
        if not self.policy_learns:
            raise ConfigError("policy has no weights, so nothing would train its memory. Set it to null.")
        self.actor_encoder, self.critic_encoder = actor_encoder, critic_encoder
        self.target_encoder = copy.deepcopy(critic_encoder).requires_grad_(False)
        self.batch_size, self.learned_steps, self.summary_size = batch_size, learned_steps, actor_encoder.size

    @property
    def trunk(self) -> Trunk:
        return Trunk(self.spec, self.normalizer, self.perception, self.actor_encoder, self.discount)

    def agent(self) -> RecurrentAgent:
        return RecurrentAgent(self.policy, self.trunk)

    def learning_rates(self) -> dict[str, float | None]:
        return super().learning_rates() | {"actor_encoder": self.policy_learning_rate}

    def update(self) -> Metrics:
        trials = self.replay.sample_trials(
            self.per_device(math.ceil(self.batch_size / self.replay.trial_steps))
        )
        steps = spread_over(trials.valid.flatten(), self.per_device(self.learned_steps))
        seen = self.perception.step_features(trials, self.normalizer)
        actor = self.actor_encoder(StepFeatures(*(each.detach() for each in seen)))
        critic, target = self.critic_encoder(seen), self.target_encoder(seen)
        first, second = (self.auxiliary_losses(trials, summaries) for summaries in (actor, critic))
        losses = {name: first[name] + second[name] for name in first}
        return self.learn(self.transitions(trials, steps, actor, critic, target), **losses)

    def transitions(self, trials: Steps, steps: Tensor, *summaries: Tensor) -> Transitions:
        """The ``steps [n]`` of the flattened ``trials``, with each encoder's summary of their past."""
        actor, critic, target = (each.flatten(0, 1) for each in summaries)
        # Without a summary, these hold the observation and the clock.
        plain = self.trunk.transitions(trials, summaries[0].detach()[..., :0])
        plain = plain.map(lambda column: column.flatten(0, 1).index_select(0, steps))
        plain = self.perception.encode_transitions(plain)
        # Each trial has one more summary than steps.
        before = steps + steps // trials.valid.shape[1]
        return plain._replace(
            features=torch.cat([plain.features, critic.index_select(0, before)], -1),
            next_features=torch.cat([plain.next_features, target[before + 1]], -1),
            actor_features=torch.cat([plain.features.detach(), actor.index_select(0, before)], -1),
            next_actor_features=torch.cat([plain.next_features, actor.detach()[before + 1]], -1),
        )

    def move_targets(self) -> None:
        super().move_targets()
        polyak_update(self.target_encoder, self.critic_encoder, self.target_rate)
