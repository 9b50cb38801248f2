"""What makes a critic value some actions less."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from lightmeta.errors import ConfigError
from lightmeta.functional.choices import combined, most_entropy, random_actions
from lightmeta.nn.critics.q import Critic
from lightmeta.nn.part import Part
from lightmeta.nn.policies.head import FORBIDDEN, masking
from lightmeta.nn.policies.soft import EpsilonGreedyPolicy, Policy
from lightmeta.settings import checks
from lightmeta.spec import Spec, Transitions
from lightmeta.storage.recipe import refuse_unused


class CriticPenalty(Part):
    """The base of a method's ``critic_penalty``, which lowers the critic's target, or adds to its loss."""

    def build(self, spec: Spec, critic: Critic, policy: Policy) -> None:
        self.spec = spec

    def lowered(self, target: Tensor, target_critic: Critic, batch: Transitions) -> Tensor:
        """What the critic learns in the place of ``target [..., n]``."""
        return target

    def losses(self, critic: Critic, policy: Policy, batch: Transitions) -> dict[str, Tensor]:
        """More losses of the critic, by name."""
        return {}


class AdvantageLearning(CriticPenalty):
    """Takes κ times the action's gap off a greedy policy's target (Baird, 1999; Bellemare et al., 2016).

    The best action stays the best, and its lead grows 1/(1 - κ) times, beyond more of the critic's noise.

    Args:
        weight: κ.
    """

    def __init__(self, *, weight: float = 0.5) -> None:
        super().__init__()
        if not 0 <= weight < 1:
            raise ConfigError(
                f"weight must be from 0 to below 1, or gaps would grow for ever, but is {weight}."
            )
        self.weight = weight

    def build(self, spec: Spec, critic: Critic, policy: Policy) -> None:
        self.spec, self.applies = spec, isinstance(policy, EpsilonGreedyPolicy)
        checks.unused("as AdvantageLearning, since the policy is not greedy", critic_penalty=not self.applies)

    @torch.no_grad()
    def lowered(self, target: Tensor, target_critic: Critic, batch: Transitions) -> Tensor:
        """y - κ·[max_b Q̄(s, b) - Q̄(s, a)]."""
        if not self.applies:
            return target
        values, groups = target_critic.value(batch.features, None), self.spec.actions.groups
        taken = (values * combined(batch.action, groups)).sum(-1, keepdim=True)
        allowed = values if batch.mask is None else values.where(combined(batch.mask, groups) > 0, taken)
        return target - self.weight * (allowed.amax(-1, keepdim=True) - taken)


class CQL(CriticPenalty):
    """Conservative Q-learning (Kumar et al., 2020): it pushes down the values of actions that data lacks.

    Args:
        weight: That of ``cql_loss``.
        samples: For continuous actions, it draws this many uniformly, and as many from the policy.
    """

    def __init__(self, *, weight: float = 1.0, samples: int = 10) -> None:
        super().__init__()
        checks.positive(weight=weight, samples=samples)
        self.weight, self.samples = weight, samples

    def build(self, spec: Spec, critic: Critic, policy: Policy) -> None:
        self.spec = spec
        if critic.lists_actions(spec):
            refuse_unused(self, "on discrete actions, over which CQL sums exactly", "samples")

    def losses(self, critic: Critic, policy: Policy, batch: Transitions) -> dict[str, Tensor]:
        return {"cql_loss": self.weight * cql_penalty(critic, policy, self.spec, batch, self.samples)}


# None, one, or several.
PenaltySetting = CriticPenalty | list[CriticPenalty] | None


class Penalties(nn.ModuleList):
    """All that a ``critic_penalty`` names, built, as one."""

    def __init__(self, setting: PenaltySetting, spec: Spec, critic: Critic, policy: Policy) -> None:
        named = setting if isinstance(setting, Sequence) else [setting] if setting else []
        for each in named:
            checks.instance_of(CriticPenalty, critic_penalty=each)
        if len({type(each) for each in named}) < len(named):
            raise ConfigError("critic_penalty names one class twice.")
        super().__init__(each.built(spec, critic, policy) for each in named)

    def lowered(self, target: Tensor, target_critic: Critic, batch: Transitions) -> Tensor:
        for each in cast(list[CriticPenalty], self):
            target = each.lowered(target, target_critic, batch)
        return target

    def losses(self, critic: Critic, policy: Policy, batch: Transitions) -> dict[str, Tensor]:
        parts = (each.losses(critic, policy, batch) for each in cast(list[CriticPenalty], self))
        return {name: loss for part in parts for name, loss in part.items()}


def cql_penalty(critic: Critic, policy: Policy, spec: Spec, batch: Transitions, samples: int) -> Tensor:
    """Σ_j mean [log ∫ exp Q_j(s, a) da - Q_j(s, a_data)]. For discrete actions the sum is exact."""
    if critic.lists_actions(spec):
        allowed = 1 if batch.mask is None else combined(batch.mask, spec.actions.groups)
        actions, log_weight = None, FORBIDDEN * (1 - allowed)
    else:
        actions, log_weight = integration_points(policy, spec, batch, samples)
    everywhere = (critic.means(batch.features, actions) + log_weight).logsumexp(-1)
    taken = critic.means(batch.features, batch.action.unsqueeze(-2)).squeeze(-1)
    return (everywhere - taken).sum(0).mean()


@torch.no_grad()
def integration_points(policy: Policy, spec: Spec, batch: Transitions, samples: int) -> tuple[Tensor, Tensor]:
    """Uniform and policy actions ``[..., n, action_size]``, and their log-weights ``[..., n]``."""
    shape, codec = (*batch.reward.shape, samples, -1), spec.actions
    mask = None if batch.mask is None else batch.mask.unsqueeze(-2).expand(shape)
    uniform = random_actions(torch.rand_like(batch.action.unsqueeze(-2).expand(shape)), codec.groups, mask)
    choices = sum(map(math.log, codec.groups)) if mask is None else most_entropy(mask, codec.groups)
    volume = torch.full_like(uniform[..., 0], codec.numbers * math.log(2)) + choices
    own = policy(batch.for_actor()[0].unsqueeze(-2).expand(shape), **masking(mask))
    log_weight = torch.cat([volume, (own.weight.log() - own.log_prob).flatten(-2)], -1)
    return torch.cat([uniform, own.actions.flatten(-3, -2)], -2), log_weight - math.log(2 * samples)
