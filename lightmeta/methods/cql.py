"""Conservative Q-learning's penalty (Kumar et al., 2020)."""

import math

import torch
from torch import Tensor

from lightmeta.functional.choices import combined, most_entropy, random_actions
from lightmeta.nn import Critic, Policy
from lightmeta.nn.policies.head import FORBIDDEN, masking
from lightmeta.spec import Spec, Transitions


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
