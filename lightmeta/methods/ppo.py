"""Proximal policy optimisation (Schulman et al., 2017), and the base of the methods that use its losses."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightmeta.agents import Agent, ReactiveAgent
from lightmeta.functional import masked_mean
from lightmeta.functional.returns import discounted_sums, td_target
from lightmeta.methods.base import Method, Metrics
from lightmeta.nn import MLP, Actor, CategoricalActor, GaussianActor, ImageEncoder
from lightmeta.nn.inputs.images import Perception
from lightmeta.nn.layers import orthogonal
from lightmeta.nn.policies.head import masking, require_masking
from lightmeta.replay.working_set import WorkingSet
from lightmeta.settings import budget, checks
from lightmeta.spec import Spec, Steps, Transitions

# Bounds the features that go through the networks in one pass, however long the trials are.
NUMBERS_AT_ONCE = 2**22


def generalized_advantages(
    *,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    continues: Tensor,
    discount: float,
    gae_lambda: float,
) -> Tensor:
    """GAE(γ, λ), on ``[..., time]``. ``continues`` is 1 where the next step starts from this one's s′."""
    errors = td_target(reward, terminated, next_value, discount) - value
    return discounted_sums(errors, discount * gae_lambda * (1 - terminated) * continues)


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's objective for each step, min(ρA, clip(ρ, 1 ± ε)·A)."""
    # The cap keeps an unlikely action's ratio finite.
    ratio = log_ratio.clamp(max=20).exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


class Rollout(NamedTuple):
    """What the losses read, with any leading axes.

    Attributes:
        features: ``[..., feature_size]``.
        action: ``[..., action_size]``.
        log_prob: ``[...]``, of the action under π_old, the policy before this batch's updates.
        advantage: ``[...]``, standardised.
        target: ``[...]``, the λ-return.
        valid: ``[...]``; 0 on padding.
        mask: ``[..., action_size]``, the choices that were allowed; ``None`` without masks.
    """

    features: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    target: Tensor
    valid: Tensor
    mask: Tensor | None = None


class OnPolicyMethod(Method):
    """An actor and a value function that learn from the latest trials, by PPO's clipped objective.

    A subclass's ``take_in`` turns trials into transitions, and calls ``compute_advantages`` and
    ``store_rollout``. Their features begin with the normalised observation, whose images ``self.perception``
    encodes as they are read.

    Args:
        extra_features: How many features a subclass appends to the observation.
        actor: By default a ``GaussianActor``, or a ``CategoricalActor`` for actions that hold only choices.
        clipped_gaussian: Makes any ``GaussianActor`` ``clipped``.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``. Both losses train it.
        hidden_sizes: The layer widths of the actor and the value function.
        activation: Their non-linearity.
        epochs: The passes over each batch of trials.
        batch_size: The steps in one update, summed over the devices.
        clip_range: ε; moving an action's probability by a larger share gains nothing.
        gae_lambda: λ of the generalised advantages.
        discrete_entropy_weight: The weight of the entropy bonus, if actions hold only choices.
        continuous_entropy_weight: The same for all others. Unless it is clipped, a number's entropy has no
            upper bound, so a weight that suits discrete actions would drown the policy in noise.
        entropy_decay_steps: The environment steps over which the bonus falls linearly to 0, so that the
            policy explores first and then sharpens.
        value_weight: The weight of the value loss.
    """

    needs_own_trials = takes_cut_trials = True
    rollout: WorkingSet
    entropy_share: Tensor
    follows_budget: ClassVar = {"entropy_decay_steps": budget.schedule}

    def __init__(
        self,
        spec: Spec,
        *,
        extra_features: int = 0,
        actor: Actor | None = None,
        clipped_gaussian: bool = False,
        image_encoder: ImageEncoder | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Literal["tanh", "relu"] = "tanh",
        epochs: int = 4,
        batch_size: int = 1024,
        clip_range: float = 0.2,
        gae_lambda: float = 0.95,
        discrete_entropy_weight: float = 0.01,
        continuous_entropy_weight: float = 0.0,
        entropy_decay_steps: int | None = None,
        value_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.positive(hidden_sizes=hidden_sizes, epochs=epochs, batch_size=batch_size)
        checks.positive(
            clip_range=clip_range, value_weight=value_weight, entropy_decay_steps=entropy_decay_steps
        )
        checks.fraction(gae_lambda=gae_lambda)
        checks.non_negative(
            discrete_entropy_weight=discrete_entropy_weight,
            continuous_entropy_weight=continuous_entropy_weight,
        )
        checks.one_of(["tanh", "relu"], activation=activation)
        checks.instance_of(Actor, actor=actor)
        self.epochs, self.batch_size = epochs, batch_size
        self.clip_range, self.gae_lambda = clip_range, gae_lambda
        self.entropy_weight = continuous_entropy_weight if spec.actions.numbers else discrete_entropy_weight
        self.value_weight, self.entropy_decay_steps = value_weight, entropy_decay_steps
        self.register_buffer("entropy_share", torch.ones(()))

        self.perception = Perception(spec, image_encoder)
        feature_size = self.perception.size + extra_features

        def new_network(outputs: int) -> nn.Module:
            layer = nn.Tanh if activation == "tanh" else nn.ReLU
            return orthogonal(MLP(feature_size, hidden_sizes, outputs, activation=layer), output_gain=0.01)

        actor = actor or self._chosen(
            "actor", GaussianActor() if spec.actions.numbers else CategoricalActor()
        )
        require_masking(actor, spec, "actor")
        self.actor = actor.built(spec, new_network)
        if isinstance(self.actor, GaussianActor):
            self.actor.clipped |= clipped_gaussian
        # Both start near 0. Until a sparse reward is found, the policy would follow random values.
        self.value_function = new_network(1)

    def create_stores(self) -> None:
        self.rollout = WorkingSet(self.device)

    def update_statistics(self, trials: Steps) -> None:
        super().update_statistics(trials)
        if self.entropy_decay_steps:
            self.entropy_share.fill_(max(0, 1 - self.env_steps / self.entropy_decay_steps))

    def value(self, features: Tensor) -> Tensor:
        return self.value_function(features).squeeze(-1)

    @torch.no_grad()
    def compute_advantages(
        self, batch: Transitions, valid: Tensor, restarts: Tensor | None = None
    ) -> Rollout:
        """Add advantages and targets to fresh transitions ``[trials, time]``.

        Credit flows back along each trial's ``valid`` steps, but not from a step that ``restarts`` marks.
        """
        follows = valid if restarts is None else valid * (1 - restarts)
        continues = pad(follows[:, 1:], (0, 1))
        # Networks skip the padding, and V(s′) is the next step's V(s) wherever there is one.
        value, log_prob = _only_where(valid, self._value_and_log_prob, batch).unbind(-1)
        last_value = _only_where(
            valid * (1 - continues),
            lambda last: self.value(self.perception.encode(last.next_features)),
            batch,
        )
        advantage = generalized_advantages(
            reward=self.normalizer.reward(batch.reward),
            value=value,
            next_value=last_value + continues * value.roll(-1, 1),
            terminated=batch.terminated,
            continues=continues,
            discount=self.discount,
            gae_lambda=self.gae_lambda,
        )
        standardised = self._standardised(advantage, valid)
        return Rollout(
            batch.features, batch.action, log_prob, standardised, advantage + value, valid, batch.mask
        )

    def _standardised(self, advantage: Tensor, valid: Tensor) -> Tensor:
        """Over the valid steps of all devices."""
        powers = torch.stack([(valid * advantage.double() ** power).sum() for power in range(3)])
        _, mean, square = (self.sum_over_devices(powers) / powers[0]).unbind()
        return (advantage - mean) / ((square - mean**2).clamp(min=0).sqrt() + 1e-8)

    def _value_and_log_prob(self, steps: Transitions) -> Tensor:
        """V(s) and log π(a|s), ``[n, 2]``."""
        features = self.perception.encode(steps.features)
        log_prob, _ = self.actor(features, steps.action, **masking(steps.mask))
        return torch.stack([self.value(features), log_prob], -1)

    def store_rollout(self, rollout: Rollout) -> None:
        """Hold the steps of ``rollout [trials, time]`` for the updates that follow."""
        self.rollout.fill_valid(rollout._asdict(), rollout.valid, passes=self.epochs)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        """K epochs, each of one ``update`` for every minibatch of the rollout."""
        return {"update": self.epochs * math.ceil(new_steps / self.batch_size)}

    def update(self) -> Metrics:
        return self.learn(Rollout(**self.rollout.next_minibatch(self.per_device(self.batch_size))))

    def learn(self, batch: Rollout, **other_losses: Tensor) -> dict[str, Tensor]:
        """One step on -L^CLIP + c₁·L^VF - c₂·S, where S is the entropy. Returns the metrics."""
        batch = batch._replace(features=self.perception.encode(batch.features))
        log_prob, entropy = self.actor(batch.features, batch.action, **masking(batch.mask))
        losses = {"actor_loss": self.actor_loss(batch, log_prob), "value_loss": self.value_loss(batch)}
        entropy = masked_mean(entropy, batch.valid)
        bonus = self.entropy_weight * self.entropy_share * entropy
        self.minimize(sum(other_losses.values(), losses["actor_loss"] + losses["value_loss"] - bonus))
        return losses | other_losses | {"entropy": entropy}

    def actor_loss(self, batch: Rollout, log_prob: Tensor) -> Tensor:
        """-L^CLIP = -mean min(ρA, clip(ρ, 1 ± ε)·A), where ρ = π(a|s) / π_old(a|s)."""
        objective = clipped_surrogate(log_prob - batch.log_prob, batch.advantage, self.clip_range)
        return -masked_mean(objective, batch.valid)

    def value_loss(self, batch: Rollout) -> Tensor:
        """c₁·L^VF, where L^VF = mean (V(s) - λ-return)²."""
        return self.value_weight * masked_mean(
            (self.value(batch.features) - batch.target).square(), batch.valid
        )


class PPO(OnPolicyMethod):
    """Improves a policy without memory on its latest episodes."""

    def __init__(self, spec: Spec, **kwargs: Any) -> None:
        super().__init__(spec, extra_features=0, **kwargs)

    def agent(self) -> Agent:
        return ReactiveAgent(self.actor, self.normalizer, self.perception)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        transitions = self.normalizer.transitions(trials)
        self.store_rollout(self.compute_advantages(transitions, trials.valid, restarts=trials.episode_start))


def _only_where(mask: Tensor, function: Callable[[Transitions], Tensor], batch: Transitions) -> Tensor:
    """``function`` of the steps of ``batch`` where ``mask [trials, time]`` is 1, and 0 elsewhere."""
    parts = mask.nonzero().split(max(1, NUMBERS_AT_ONCE // batch.features.shape[-1]))
    results = torch.cat([function(batch.map(itemgetter(part.unbind(1)))) for part in parts])
    return results.new_zeros(*mask.shape, *results.shape[1:]).index_put_((mask.bool(),), results)
