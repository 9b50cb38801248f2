"""The soft actor-critic losses, on whatever features a method supplies."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightmeta import checks
from lightmeta.functional import td_target
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.nn import (
    CategoricalPolicy,
    Choices,
    Critic,
    ImageEncoder,
    Perception,
    Policy,
    QCritic,
    TanhGaussianPolicy,
    frozen,
    polyak_update,
)
from lightmeta.spec import Spec, Steps, Transitions


class ActorCriticMethod(OffPolicyMethod):
    """A policy, a critic with a target copy, and a temperature, with one loss for each.

    Args:
        extra_features: How many features a subclass appends to those of ``self.perception``.
        policy: By default a ``TanhGaussianPolicy``, or a ``CategoricalPolicy`` for discrete actions.
        critic: By default a ``QCritic`` with two members.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``. The critic trains it.
        hidden_sizes: The layer widths of the policy and the critic.
        policy_learning_rate: The policy's own rate.
        target_rate: How far each update moves the target critic towards the critic.
        reward_scale: Multiplies the rewards that the critic learns from.
        temperature: α, the weight of the entropy bonus; only its start if it is tuned.
        tune_temperature: Adjust α so that the policy's entropy meets ``target_entropy``.
        target_entropy: In nats. By default minus the action size, or 0.3·ln n for n discrete actions.
        cql_weight: Above 0, the critic is conservative (Kumar et al., 2020): it pushes down the values of
            actions that the data does not hold.
        cql_samples: For continuous actions, CQL draws this many uniformly, and as many from the policy.
    """

    def __init__(
        self,
        spec: Spec,
        extra_features: int = 0,
        *,
        policy: Policy | None = None,
        critic: Critic | None = None,
        image_encoder: ImageEncoder | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        policy_learning_rate: float | None = None,
        target_rate: float = 0.005,
        reward_scale: float = 1.0,
        temperature: float = 1.0,
        tune_temperature: bool = True,
        target_entropy: float | None = None,
        cql_weight: float = 0.0,
        cql_samples: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.positive(
            hidden_sizes=hidden_sizes,
            policy_learning_rate=policy_learning_rate,
            target_rate=target_rate,
            reward_scale=reward_scale,
            temperature=temperature,
            cql_samples=cql_samples,
        )
        checks.non_negative(cql_weight=cql_weight)
        checks.fraction(target_rate=target_rate)
        checks.finite(target_entropy=target_entropy)
        checks.instance_of(Policy, policy=policy)
        checks.instance_of(Critic, critic=critic)
        self.policy_learning_rate = policy_learning_rate
        self.target_rate, self.reward_scale = target_rate, reward_scale
        self.cql_weight, self.cql_samples = cql_weight, cql_samples
        if target_entropy is None:
            target_entropy = 0.3 * math.log(spec.action_size) if spec.discrete else -spec.action_size
        self.target_entropy = target_entropy

        self.perception = Perception(spec, image_encoder)
        feature_size = self.perception.size + extra_features
        self.critic = (critic or QCritic()).built(feature_size, spec, hidden_sizes)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        policy = policy or (CategoricalPolicy() if spec.discrete else TanhGaussianPolicy())
        self.policy = policy.built(feature_size, spec, hidden_sizes, self.critic)
        self._policy_learns = any(parameter.requires_grad for parameter in self.policy.parameters())
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(temperature)), requires_grad=tune_temperature and self._policy_learns
        )

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.detach().exp()

    def learning_rates(self) -> dict[str, float | None]:
        return {"policy": self.policy_learning_rate}

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        self.policy.schedule(self.env_steps)

    @torch.no_grad()
    def critic_target(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """y = c·r + γ(1 - d)[Q̄(s′, a′) - α log π(a′|s′)], as atoms and their masses, each ``[..., n]``."""
        choices = self.policy(batch.next_features)
        atoms, mass = self.target_critic.atoms(batch.next_features, choices.actions)
        soft_value = (atoms - self.temperature * choices.log_prob.unsqueeze(-1)).flatten(-2)
        reward = self.reward_scale * self.normalizer.reward(batch.reward)
        target = td_target(reward.unsqueeze(-1), batch.terminated.unsqueeze(-1), soft_value, self.discount)
        return target, (mass * choices.weight.unsqueeze(-1)).flatten(-2)

    def critic_loss(self, batch: Transitions) -> Tensor:
        """Σ_j mean (Q_j(s, a) - y)². Its gradient also reaches whatever computed ``batch.features``."""
        return self.critic.loss(batch.features, batch.action, *self.critic_target(batch))

    def cql_loss(self, batch: Transitions) -> Tensor:
        """w·Σ_j mean [log ∫ exp Q_j(s, a) da - Q_j(s, a_data)]. For discrete actions the sum is exact."""
        actions, log_weight = (None, 0) if self.spec.discrete else self._integration_points(batch)
        everywhere = (self.critic.means(batch.features, actions) + log_weight).logsumexp(-1)
        taken = self.critic.means(batch.features, batch.action.unsqueeze(-2)).squeeze(-1)
        return self.cql_weight * (everywhere - taken).sum(0).mean()

    @torch.no_grad()
    def _integration_points(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Uniform and policy actions ``[..., n, action_size]``, and their log-weights ``[..., n]``."""
        shape = (*batch.reward.shape, self.cql_samples, -1)
        uniform = 2 * torch.rand_like(batch.action.unsqueeze(-2).expand(shape)) - 1
        volume = torch.full_like(uniform[..., 0], self.spec.action_size * math.log(2))
        own = self.policy(batch.features.unsqueeze(-2).expand(shape))
        log_weight = torch.cat([volume, (own.weight.log() - own.log_prob).flatten(-2)], -1)
        return torch.cat([uniform, own.actions.flatten(-3, -2)], -2), log_weight - math.log(
            2 * self.cql_samples
        )

    def actor_loss(self, batch: Transitions, choices: Choices) -> Tensor:
        """mean [α log π(ã|s) - min_j Q_j(s, ã)], for ``choices`` ã of the policy."""
        with frozen(self.critic):
            value = self.critic.value(batch.features.detach(), choices.actions)
        return (choices.weight * (self.temperature * choices.log_prob - value)).sum(-1).mean()

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        """Raises α exactly when ``entropy`` is below its target."""
        return self.log_temperature * (entropy.detach() - self.target_entropy)

    def learn(self, batch: Transitions, **other_losses: Tensor) -> dict[str, Tensor]:
        """One step on the three losses and any others, then move the target critic. Returns the metrics.

        One backward pass serves all, because no loss has a gradient for another's network.
        """
        losses = {"critic_loss": self.critic_loss(batch), **other_losses}
        if self.cql_weight:
            losses["cql_loss"] = self.cql_loss(batch)
        metrics = {}
        if self._policy_learns:
            choices = self.policy(batch.features.detach())
            metrics = {"entropy": choices.entropy().mean(), "temperature": self.temperature}
            losses["actor_loss"] = self.actor_loss(batch, choices)
        if self.log_temperature.requires_grad:
            losses["temperature_loss"] = self.temperature_loss(metrics["entropy"])
        self.minimize(torch.stack(list(losses.values())).sum())
        polyak_update(self.target_critic, self.critic, self.target_rate)
        return losses | metrics
