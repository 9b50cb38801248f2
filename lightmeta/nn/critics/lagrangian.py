"""Keeping limits by Lagrangian relaxation: the policy maximises Q - Σ_i λ_i·Q_ci (Ray et al., 2019)."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightmeta.constraints import ACTION_CHANGE, action_units
from lightmeta.functional.returns import td_target, traced_returns
from lightmeta.nn.critics.costs import CostCritic, CostScale
from lightmeta.nn.critics.multiplier import Multipliers
from lightmeta.nn.critics.q import Critic
from lightmeta.nn.inputs.robust import ValueScale
from lightmeta.nn.policies.head import masking
from lightmeta.nn.policies.soft import Policy
from lightmeta.spec import Spec, Transitions

# As the learning rates decay, a limit that was broken could no longer be restored. So λ falls as slowly as
# they are, but at least by the first share of its rise; and without a decay by the second.
LEAST_FALL, STEADY_FALL = 0.1, 0.5
# The critic of a number's changes would hold it where the earlier policy had it, although moving all actions
# together changes nothing. So that counts only by this share, beside ``change_losses``.
CHANGE_CRITIC_SHARE = 0.1


class Lagrangian(nn.Module):
    """A cost critic Q_c and a multiplier λ for each of the ``spec``'s limits.

    Costs are scaled as values are, so λ = 1 weighs a usual cost like a usual reward. A ``cost`` of NaN, as
    in logs, is not learned from.
    """

    units: Tensor
    shares: Tensor
    value_unit: Tensor

    def __init__(self, spec: Spec, feature_size: int, hidden_sizes: Sequence[int], *, lists: bool) -> None:
        super().__init__()
        self.names, limits = zip(*spec.limits, strict=True)
        critic = CostCritic(members=len(limits), layer_norm=True, combinations=lists)
        self.critic = critic.built(feature_size, spec, hidden_sizes)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.multipliers, self.rewards = Multipliers(limits), ValueScale()
        self.costs = CostScale([limit / spec.episode_steps for limit in limits])
        self.register_buffer("units", action_units(spec)[: spec.actions.numbers], persistent=False)
        shares = [
            CHANGE_CRITIC_SHARE if name == ACTION_CHANGE and spec.continuous else 1.0 for name in self.names
        ]
        self.register_buffer("shares", torch.tensor(shares), persistent=False)
        self.register_buffer("value_unit", torch.ones(()))

    @property
    def weights(self) -> Tensor:
        """λ ``[limits]``, in the units of the method's own values."""
        return self.multipliers.values * self.value_unit

    def metrics(self) -> dict[str, Tensor]:
        values = self.multipliers.values.clone().unbind()
        return {f"multiplier.{name}": value for name, value in zip(self.names, values, strict=True)}

    def penalty(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """Σ_i λ_i·Q_ci, ``[..., choices]``."""
        return (self.critic(features, actions).movedim(0, -1) * (self.shares * self.weights)).sum(-1)

    @torch.no_grad()
    def target(
        self, policy: Policy, batch: Transitions, discount: float | Tensor, traces: Tensor | None = None
    ) -> Tensor:
        """y_c = c + γ(1 - d)·Q̄_c(s′, a′) ``[..., limits]``. With ``traces [trials, time]``, its λ-return."""
        assert batch.cost is not None
        gamma = batch.cost.new_zeros(()) + discount
        cost = self.costs(batch.cost, batch.terminated, gamma).movedim(-1, 0)
        following = policy(batch.for_actor()[1], **masking(batch.next_mask))
        later = (self.target_critic(batch.next_features, following.actions) * following.weight).sum(-1)
        target = td_target(cost, batch.terminated, later, gamma)
        if traces is not None:
            target = traced_returns(target, cost, gamma * (1 - batch.terminated), traces)
        return target.movedim(0, -1)

    def critic_loss(self, batch: Transitions, target: Tensor) -> Tensor:
        """J_c, on the steps whose ``target [..., limits]`` is known."""
        return self.critic.loss(batch.features, batch.action, target.nan_to_num(), target.isfinite())

    def change_losses(self, policy: Policy, batch: Transitions) -> dict[str, Tensor]:
        """λ·|μ(s′) - μ(s)|. A limit on ``action_change`` is one on the policy, whose gradient is known."""
        if ACTION_CHANGE not in self.names or not len(self.units):
            return {}
        index, pairs = self.names.index(ACTION_CHANGE), torch.stack(batch.for_actor()).detach()
        now, then = policy.act(pairs, deterministic=True)[..., : len(self.units)]
        change = ((then - now).abs() * self.units).sum(-1).mean()
        return {"action_change_loss": (self.weights * self.costs.gain)[index] * change}

    def refit(self, steps: Tensor, discount: Tensor, rate: float, reward_gain: Tensor | float) -> None:
        """Move the scales towards those of ``steps [n, 2 + limits]``, each its d, r and costs.

        The method's critic learns rewards times ``reward_gain``.
        """
        self.rewards.refit(steps[:, 1], steps[:, 0], discount, rate)
        self.value_unit.copy_(reward_gain / self.rewards.scale[0])
        if len(known := steps[steps.isfinite().all(1)]):
            self.costs.refit(known[:, 2:], known[:, 0], discount, rate)

    def follow(
        self, moments: Tensor, env_steps: int, decay_steps: int | None, updates_per_step: float
    ) -> None:
        """Move λ by the ``moments [3, limits]`` of greedy episodes: their count, Σc and Σc²."""
        fall = max(1 - env_steps / decay_steps, LEAST_FALL) if decay_steps else STEADY_FALL
        self.multipliers.update(moments, self.costs.spread, env_steps, fall, updates_per_step)


class PenalizedCritic(Critic):
    """What a policy under limits maximises: the ``critic``'s value, less the ``lagrangian``'s penalty."""

    def __init__(self, critic: Critic, lagrangian: Lagrangian) -> None:
        super().__init__()
        self.critic, self.lagrangian, self.combinations = critic, lagrangian, critic.combinations

    def value(self, features: Tensor, actions: Tensor | None) -> Tensor:
        return self.critic.value(features, actions) - self.lagrangian.penalty(features, actions)


def penalized(critic: Critic, lagrangian: Lagrangian | None) -> Critic:
    return PenalizedCritic(critic, lagrangian) if lagrangian else critic
