"""The networks and the losses of soft actor-critic (Haarnoja et al., 2018)."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightmeta import checks
from lightmeta.functional import td_target
from lightmeta.functional.choices import most_entropy, random_actions
from lightmeta.nn import (
    CategoricalPolicy,
    Choices,
    Critic,
    Normalizer,
    Policy,
    QCritic,
    TanhGaussianPolicy,
    frozen,
    polyak_update,
)
from lightmeta.nn.head import FORBIDDEN, masking, require_masking
from lightmeta.spec import Spec, Transitions

# The share of a uniform choice's entropy that the temperature aims for.
CHOICE_ENTROPY = 0.3


class SoftLearner(nn.Module):
    """A policy, a critic with a target copy, and a temperature, with one loss for each.

    An ``ActorCriticMethod`` is one, and can make more with ``new_learner``.
    """

    spec: Spec
    discount: float
    normalizer: Normalizer

    def _build(
        self,
        feature_size: int,
        *,
        policy: Policy | None,
        critic: Critic | None,
        hidden_sizes: Sequence[int],
        target_rate: float,
        reward_scale: float,
        temperature: float,
        tune_temperature: bool,
        target_entropy: float | None,
        cql_weight: float,
        cql_samples: int,
    ) -> None:
        checks.positive(
            hidden_sizes=hidden_sizes,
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
        spec = self.spec
        self.target_rate, self.reward_scale = target_rate, reward_scale
        self.cql_weight, self.cql_samples = cql_weight, cql_samples
        numbers, self._choice_entropy = spec.actions.numbers, sum(map(math.log, spec.actions.groups))
        if target_entropy is None:
            target_entropy = CHOICE_ENTROPY * self._choice_entropy - numbers
        self.target_entropy = target_entropy

        self.critic = (critic or QCritic()).built(feature_size, spec, hidden_sizes)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        policy = policy or (TanhGaussianPolicy() if numbers else CategoricalPolicy())
        require_masking(policy, spec, "policy")
        self.policy = policy.built(feature_size, spec, hidden_sizes, self.critic)
        self._policy_learns = any(parameter.requires_grad for parameter in self.policy.parameters())
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(temperature)), requires_grad=tune_temperature and self._policy_learns
        )

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.detach().exp()

    def policy_input(self, features: Tensor) -> Tensor:
        """What the policy reads of a batch's features: all of them, without their gradient."""
        return features.detach()

    def critic_input(self, features: Tensor) -> Tensor:
        """What the critic reads of a batch's features: all of them."""
        return features

    @torch.no_grad()
    def critic_target(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """y = c·r + γ(1 - d)[Q̄(s′, a′) - α log π(a′|s′)], as atoms and their masses, each ``[..., n]``."""
        choices = self.policy(self.policy_input(batch.next_features), **masking(batch.next_mask))
        atoms, mass = self.target_critic.atoms(self.critic_input(batch.next_features), choices.actions)
        soft_value = (atoms - self.temperature * choices.log_prob.unsqueeze(-1)).flatten(-2)
        reward = self.reward_scale * self.normalizer.reward(batch.reward)
        target = td_target(reward.unsqueeze(-1), batch.terminated.unsqueeze(-1), soft_value, self.discount)
        return target, (mass * choices.weight.unsqueeze(-1)).flatten(-2)

    def critic_loss(self, batch: Transitions) -> Tensor:
        """Σ_j mean (Q_j(s, a) - y)². Its gradient also reaches whatever computed ``batch.features``."""
        return self.critic.loss(self.critic_input(batch.features), batch.action, *self.critic_target(batch))

    def cql_loss(self, batch: Transitions) -> Tensor:
        """w·Σ_j mean [log ∫ exp Q_j(s, a) da - Q_j(s, a_data)]. For discrete actions the sum is exact."""
        allowed = 0 if batch.mask is None else FORBIDDEN * (1 - batch.mask)
        actions, log_weight = (None, allowed) if self.spec.discrete else self._integration_points(batch)
        features = self.critic_input(batch.features)
        everywhere = (self.critic.means(features, actions) + log_weight).logsumexp(-1)
        taken = self.critic.means(features, batch.action.unsqueeze(-2)).squeeze(-1)
        return self.cql_weight * (everywhere - taken).sum(0).mean()

    @torch.no_grad()
    def _integration_points(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Uniform and policy actions ``[..., n, action_size]``, and their log-weights ``[..., n]``."""
        shape, codec = (*batch.reward.shape, self.cql_samples, -1), self.spec.actions
        mask = None if batch.mask is None else batch.mask.unsqueeze(-2).expand(shape)
        uniform = random_actions(
            torch.rand_like(batch.action.unsqueeze(-2).expand(shape)), codec.groups, mask
        )
        choices = self._choice_entropy if mask is None else most_entropy(mask, codec.groups)
        volume = torch.full_like(uniform[..., 0], codec.numbers * math.log(2)) + choices
        own = self.policy(self.policy_input(batch.features).unsqueeze(-2).expand(shape), **masking(mask))
        log_weight = torch.cat([volume, (own.weight.log() - own.log_prob).flatten(-2)], -1)
        return torch.cat([uniform, own.actions.flatten(-3, -2)], -2), log_weight - math.log(
            2 * self.cql_samples
        )

    def actor_loss(self, batch: Transitions, choices: Choices) -> Tensor:
        """mean [α log π(ã|s) - min_j Q_j(s, ã)], for ``choices`` ã of the policy."""
        with frozen(self.critic):
            value = self.critic.value(self.critic_input(batch.features).detach(), choices.actions)
        return (choices.weight * (self.temperature * choices.log_prob - value)).sum(-1).mean()

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        """Raises α exactly when ``entropy`` is below its target."""
        return self.log_temperature * (entropy.detach() - self.target_entropy)

    def soft_losses(self, batch: Transitions) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The losses to sum, and other metrics. No loss has a gradient for another's network."""
        losses, metrics = {"critic_loss": self.critic_loss(batch)}, {}
        if self.cql_weight:
            losses["cql_loss"] = self.cql_loss(batch)
        if self._policy_learns:
            choices = self.policy(self.policy_input(batch.features), **masking(batch.mask))
            metrics = {"entropy": choices.entropy().mean(), "temperature": self.temperature}
            losses["actor_loss"] = self.actor_loss(batch, choices)
        if self.log_temperature.requires_grad:
            losses["temperature_loss"] = self.temperature_loss(metrics["entropy"] + self._masked_away(batch))
        return losses, metrics

    def _masked_away(self, batch: Transitions) -> Tensor | float:
        """The part of the target entropy that masks put out of reach. Asked for it, α would grow for ever."""
        if batch.mask is None or not self._choice_entropy:
            return 0.0
        share = CHOICE_ENTROPY if self.spec.actions.numbers else self.target_entropy / self._choice_entropy
        return share * (self._choice_entropy - most_entropy(batch.mask, self.spec.actions.groups).mean())

    def move_targets(self) -> None:
        polyak_update(self.target_critic, self.critic, self.target_rate)
