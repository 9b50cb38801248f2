"""Soft actor-critic (Haarnoja et al., 2018).

``SAC.update`` draws a batch, and ``ActorCriticMethod.learn`` takes one step on the three losses below.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightmeta.agents import Agent, ReactiveAgent
from lightmeta.errors import ConfigError
from lightmeta.functional import td_target
from lightmeta.functional.choices import most_entropy
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.nn import (
    CategoricalPolicy,
    Choices,
    Critic,
    ImageEncoder,
    Policy,
    QCritic,
    TanhGaussianPolicy,
)
from lightmeta.nn.critics.lagrangian import Lagrangian, penalized
from lightmeta.nn.critics.penalties import Penalties, PenaltySetting
from lightmeta.nn.inputs.images import Perception
from lightmeta.nn.inputs.robust import FORGETTING
from lightmeta.nn.layers import frozen, polyak_update
from lightmeta.nn.policies.head import masking, require_masking
from lightmeta.settings import budget, checks
from lightmeta.spec import Spec, Steps, Transitions
from lightmeta.storage.recipe import refuse_unused

# The share of a uniform choice's entropy that the temperature aims for.
CHOICE_ENTROPY = 0.3
# Under limits: the share of batches that measure the costs as deployed, and the steps that scale them.
GREEDY_SHARE, SCALED_STEPS = 0.5, 2048
# What a second learner reads of its method.
SHARED = (
    "discount",
    "target_rate",
    "target_entropy",
    "policy_learns",
    "penalties",
    "lagrangian",
    "scaled_reward",
    "unreachable_entropy",
)


@torch.no_grad()
def soft_target(
    policy: Policy,
    target_critic: Critic,
    temperature: Tensor,
    batch: Transitions,
    reward: Tensor,
    discount: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """y = r + γ(1 - d)[min_j Q̄_j(s′, a′) - α log π(a′|s′)], for a′ ~ π(·|s′).

    It comes as values and their weights ``[..., n]``, of which the weighted sum is y: n is 1 for a plain
    critic and continuous actions, and otherwise counts the discrete actions times the quantiles.
    """
    _, next_state = batch.for_actor()
    next_action = policy(next_state, **masking(batch.next_mask))
    next_value, mass = target_critic.atoms(batch.next_features, next_action.actions)  # min_j Q̄_j
    soft_value = (next_value - temperature * next_action.log_prob.unsqueeze(-1)).flatten(-2)
    gamma = discount if batch.discount is None else batch.discount.unsqueeze(-1)
    target = td_target(reward.unsqueeze(-1), batch.terminated.unsqueeze(-1), soft_value, gamma)
    return target, (mass * next_action.weight.unsqueeze(-1)).flatten(-2)


def soft_actor_loss(critic: Critic, temperature: Tensor, batch: Transitions, choices: Choices) -> Tensor:
    """J_π = mean [α log π(ã|s) - min_j Q_j(s, ã)], for the policy's reparameterised ``choices`` ã."""
    with frozen(critic):
        value = critic.value(batch.features.detach(), choices.actions)  # min_j Q_j
    return (choices.weight * (temperature * choices.log_prob - value)).sum(-1).mean()


def soft_temperature_loss(log_temperature: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """J_α = log α·(H - H̄), which raises α exactly when the entropy H is below its target."""
    return log_temperature * (entropy.detach() - target_entropy)


class ActorCriticMethod(OffPolicyMethod):
    """A policy π, a critic Q with its target Q̄, and a temperature α, on features that a subclass supplies.

    Under ``spec.limits`` it has a ``lagrangian``, whose penalty the policy takes off Q.

    Args:
        extra_features: How many features a subclass appends to those of ``self.perception``.
        policy: By default a ``TanhGaussianPolicy``, or a ``CategoricalPolicy`` for actions of only choices.
        critic: By default a ``QCritic`` with two members.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``. The critic trains it.
        hidden_sizes: The layer widths of the policy and the critic.
        policy_learning_rate: The policy's own rate.
        target_rate: How far each update moves the target critic towards the critic.
        reward_scale: Multiplies the rewards that the critic learns from.
        temperature: α, the weight of the entropy bonus; only its start if it is tuned.
        final_temperature: If given, α falls geometrically to this, over ``entropy_decay_steps``.
        entropy_decay_steps: The environment steps of that fall.
        tune_temperature: Adjust α so that the policy's entropy meets ``target_entropy``.
        target_entropy: In nats. By default -1 for each of an action's numbers, and 0.3·ln n for each choice
            among n. Masks lower it in proportion.
        critic_penalty: What makes the critic value some actions less: ``CQL``, ``AdvantageLearning``, or
            a list.
    """

    # Whether the critic reads the very features that the agent acts on.
    shares_features = True
    follows_budget: ClassVar = {"entropy_decay_steps": budget.schedule}

    def __init__(
        self,
        spec: Spec,
        *,
        extra_features: int = 0,
        policy: Policy | None = None,
        critic: Critic | None = None,
        image_encoder: ImageEncoder | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        policy_learning_rate: float | None = None,
        target_rate: float = 0.005,
        reward_scale: float = 1.0,
        temperature: float = 1.0,
        final_temperature: float | None = None,
        entropy_decay_steps: int = 1_000_000,
        tune_temperature: bool = True,
        target_entropy: float | None = None,
        critic_penalty: PenaltySetting = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.positive(hidden_sizes=hidden_sizes, policy_learning_rate=policy_learning_rate)
        checks.positive(target_rate=target_rate, reward_scale=reward_scale, temperature=temperature)
        checks.positive(final_temperature=final_temperature, entropy_decay_steps=entropy_decay_steps)
        checks.fraction(target_rate=target_rate)
        checks.finite(target_entropy=target_entropy)
        checks.instance_of(Policy, policy=policy)
        checks.instance_of(Critic, critic=critic)
        critic = critic or self._chosen("critic", QCritic())
        policy = policy or self._chosen(
            "policy", TanhGaussianPolicy() if spec.actions.numbers else CategoricalPolicy()
        )
        require_masking(policy, spec, "policy")
        self.policy_learning_rate, self.target_rate = policy_learning_rate, target_rate
        self.reward_scale, self.entropy_decay_steps = reward_scale, entropy_decay_steps
        self._choice_entropy = sum(map(math.log, spec.actions.groups))
        if target_entropy is None:
            target_entropy = self._chosen("target_entropy", self.default_target_entropy())
        self.perception, self.target_entropy = Perception(spec, image_encoder), target_entropy
        self._unbuilt = policy, critic, hidden_sizes, temperature, tune_temperature
        self.lagrangian = None
        if spec.limits:
            size = self.perceived_size() + extra_features
            self.lagrangian = Lagrangian(spec, size, hidden_sizes, lists=critic.lists_actions(spec))
        self.critic, self.target_critic, self.policy, self.log_temperature = self.new_networks(extra_features)
        self.penalties = Penalties(critic_penalty, spec, self.critic, self.policy)
        self.policy_learns = any(weight.requires_grad for weight in self.policy.parameters())
        self.first_temperature, self.final_temperature = float(self.temperature), final_temperature
        self._check_temperature()

    def _check_temperature(self) -> None:
        if not self.policy_learns:
            refuse_unused(
                self,
                "on a greedy policy",
                "policy_learning_rate",
                "temperature",
                "final_temperature",
                "target_entropy",
            )
        elif not self.log_temperature.requires_grad:
            refuse_unused(self, "without tune_temperature", "target_entropy")
        elif self.final_temperature:
            raise ConfigError("final_temperature and tune_temperature would both set α. Unset one.")
        if not self.uses_entropy_schedule():
            reason = "without a final_temperature" if self.policy_learns else "on a greedy policy"
            refuse_unused(self, reason, "entropy_decay_steps")

    def default_target_entropy(self) -> float:
        return CHOICE_ENTROPY * self._choice_entropy - self.spec.actions.numbers

    def uses_entropy_schedule(self) -> bool:
        return bool(self.final_temperature)

    def learn(self, batch: Transitions, **other_losses: Tensor) -> dict[str, Tensor]:
        """One step on the sum of SAC's losses and any others, then move the targets. Returns the metrics."""
        losses, metrics = self.soft_losses(batch)
        losses |= other_losses
        self.minimize(losses)
        self.move_targets()
        return losses | metrics

    def soft_losses(self, batch: Transitions) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The losses to sum, and other metrics. No loss has a gradient for another's network."""
        losses, metrics = self.critic_losses(batch), {}
        if self.policy_learns:
            state, _ = batch.for_actor()  # Detached, so the actor trains no encoder of the critic's.
            choices = self.policy(state, **masking(batch.mask))  # ã ~ π(·|s)
            metrics = {"entropy": choices.entropy().mean(), "temperature": self.temperature}
            losses["actor_loss"] = self.actor_loss(batch, choices)
        if self.lagrangian:
            losses |= self.lagrangian.change_losses(self.policy, batch)
            metrics |= self.lagrangian.metrics()
        if self.log_temperature.requires_grad:
            losses["temperature_loss"] = self.temperature_loss(
                metrics["entropy"] + self.unreachable_entropy(batch)
            )
        return losses, metrics

    def critic_losses(self, batch: Transitions) -> dict[str, Tensor]:
        losses = {"critic_loss": self.critic_loss(batch)}
        if self.lagrangian:
            target = batch.cost_target
            target = self.lagrangian.target(self.policy, batch, self.discount) if target is None else target
            losses["cost_critic_loss"] = self.lagrangian.critic_loss(batch, target)
        return losses | self.penalties.losses(self.critic, self.policy, batch)

    def critic_target(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """y, as ``soft_target`` gives it, less any ``critic_penalty``."""
        reward, alpha = self.scaled_reward(batch), self.temperature
        target, mass = soft_target(self.policy, self.target_critic, alpha, batch, reward, self.discount)
        return self.penalties.lowered(target, self.target_critic, batch), mass

    def critic_loss(self, batch: Transitions) -> Tensor:
        """J_Q = Σ_j mean (Q_j(s, a) - y)². Its gradient also reaches whatever computed ``batch.features``."""
        return self.critic.loss(batch.features, batch.action, *self.critic_target(batch))

    def actor_loss(self, batch: Transitions, choices: Choices) -> Tensor:
        return soft_actor_loss(penalized(self.critic, self.lagrangian), self.temperature, batch, choices)

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        return soft_temperature_loss(self.log_temperature, entropy, self.target_entropy)

    def move_targets(self) -> None:
        """Q̄ ← τ·Q + (1 - τ)·Q̄."""
        polyak_update(self.target_critic, self.critic, self.target_rate)
        if self.lagrangian:
            polyak_update(self.lagrangian.target_critic, self.lagrangian.critic, self.target_rate)

    @property
    def temperature(self) -> Tensor:
        return self.log_temperature.detach().exp()

    def scaled_reward(self, batch: Transitions) -> Tensor:
        return self.reward_scale * self.normalizer.reward(batch.reward)

    def unreachable_entropy(self, batch: Transitions) -> Tensor | float:
        """The part of the target entropy that masks put out of reach. Asked for it, α would grow for ever."""
        if batch.mask is None or not self._choice_entropy:
            return 0.0
        lost = self._choice_entropy - most_entropy(batch.mask, self.spec.actions.groups).mean()
        return self.choice_entropy_share() * lost

    def choice_entropy_share(self) -> Tensor | float:
        """The target entropy of an action's choices, as a share of the most that they can have."""
        return CHOICE_ENTROPY if self.spec.actions.numbers else self.target_entropy / self._choice_entropy

    def perceived_size(self) -> int:
        """How many features stand for the observation."""
        return self.perception.size

    def new_networks(self, extra_features: int) -> tuple[Critic, Critic, Policy, nn.Parameter]:
        """Q, Q̄, π and log α."""
        policy, critic, hidden_sizes, temperature, tuned = self._unbuilt
        critic = critic.built(size := self.perceived_size() + extra_features, self.spec, hidden_sizes)
        policy = policy.built(size, self.spec, hidden_sizes, penalized(critic, self.lagrangian))
        tuned = tuned and any(weight.requires_grad for weight in policy.parameters())
        log_temperature = nn.Parameter(torch.tensor(math.log(temperature)), requires_grad=tuned)
        return critic, copy.deepcopy(critic).requires_grad_(False), policy, log_temperature

    def new_learner(self, extra_features: int) -> "SoftLearner":
        """Another set of networks, which learns by this method's settings."""
        return SoftLearner(self, extra_features)

    def learning_rates(self) -> dict[str, float | None]:
        return {"policy": self.policy_learning_rate}

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        self.policy.schedule(self.env_steps)
        if self.final_temperature:
            self.log_temperature.fill_(self.scheduled_log_temperature(self.final_temperature))

    def update_statistics(self, trials: Steps) -> None:
        super().update_statistics(trials)
        if self.lagrangian:
            self.lagrangian.rewards.take_in(trials, self.sum_over_devices)

    def take_costs(self, moments: Tensor, new_steps: int) -> None:
        # Scales that followed only the recent steps would change what λ means faster than it can move.
        steps = self.replay.sample_evenly(self.per_device(SCALED_STEPS))
        assert self.lagrangian and steps.cost is not None
        rows = self.gather_over_devices(torch.column_stack([steps.terminated, steps.reward, steps.cost]))
        gain = self.reward_scale * (self.normalizer.returns.scale[0] if self.normalizer.returns else 1)
        rate = min(1, FORGETTING * new_steps / self.env_steps)
        self.lagrangian.refit(rows, torch.as_tensor(self.discount), rate, gain)
        if moments[0, 0]:
            self.lagrangian.follow(
                moments, self.env_steps, self.learning_rate_decay_steps, self.updates_per_step
            )

    @property
    def greedy_share(self) -> float:  # type: ignore[override]
        return GREEDY_SHARE * bool(self.lagrangian and self.env_steps >= self.warmup_steps)

    def scheduled_log_temperature(self, final: float) -> float:
        """log α now, on its way to ``final``."""
        share = min(1, self.env_steps / self.entropy_decay_steps)
        return math.log(self.first_temperature) * (1 - share) + math.log(final) * share


class SAC(ActorCriticMethod):
    """Maximises return plus entropy on one task, from replay.

    Args:
        batch_size: The steps in one update, summed over the devices.
    """

    takes_demonstrations = takes_constraints = learns_in_bf16 = True

    def __init__(self, spec: Spec, *, batch_size: int = 256, **kwargs: Any) -> None:
        super().__init__(spec, extra_features=0, **kwargs)
        checks.positive(batch_size=batch_size)
        self.batch_size = batch_size

    def agent(self) -> Agent:
        return ReactiveAgent(self.policy, self.normalizer, self.perception)

    def update(self) -> Metrics:
        steps = self.replay.sample_steps(self.per_device(self.batch_size))
        return self.learn(self.perception.transitions(steps, self.normalizer))


class SoftLearner(nn.Module):
    """One more soft actor-critic inside a ``method``, with networks of its own and the method's settings.

    Its step is ``ActorCriticMethod``'s own code, so the method's overrides of the losses do not reach it.
    """

    soft_losses: Any = ActorCriticMethod.soft_losses
    critic_losses: Any = ActorCriticMethod.critic_losses
    critic_target = ActorCriticMethod.critic_target
    critic_loss = ActorCriticMethod.critic_loss
    actor_loss = ActorCriticMethod.actor_loss
    temperature_loss = ActorCriticMethod.temperature_loss
    move_targets: Any = ActorCriticMethod.move_targets
    temperature = ActorCriticMethod.temperature

    def __init__(self, method: ActorCriticMethod, extra_features: int) -> None:
        super().__init__()
        self._method = (method,)  # Not as a submodule.
        networks = method.new_networks(extra_features)
        self.critic, self.target_critic, self.policy, self.log_temperature = networks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method[0], name) if name in SHARED else super().__getattr__(name)
