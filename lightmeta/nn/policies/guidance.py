"""How near a policy stays to advice: logged actions, a controller's, or those of the agent that it began as.

In all of these, ``batch`` is ``[n]`` steps, and one whose ``advice`` is NaN does not count.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.functional.choices import combined
from lightmeta.nn.critics.q import Critic
from lightmeta.nn.part import Part
from lightmeta.nn.policies.head import FORBIDDEN, masking
from lightmeta.nn.policies.soft import Policy
from lightmeta.settings import checks
from lightmeta.spec import Spec, Transitions

# The step with which the critic's slope is measured, of an action's range of 2.
NUDGE = 0.05


class Guidance(Part):
    """For a run that starts from logs, demonstrations, a controller or a checkpoint. Others ignore it.

    The actor minimises ‖μ(x) - advice‖ + t·J_π / ‖∂Q/∂a‖, in which the norms are root mean squares over the
    batch. So the share t of its distance from the advice goes up the critic's slope, in any units of reward.

    Args:
        trust: The most t for logged actions. Their noise sets that distance, so narrow logs are only cloned.
        reach: In a simulator the distance grows from 0 without bound. This is its size half way, of an
            action's range of 2.
        clone_steps: The env steps in which a controller is only cloned.
    """

    def __init__(self, *, trust: float = 0.5, reach: float = 0.05, clone_steps: int = 4000) -> None:
        super().__init__()
        checks.fraction(trust=trust)
        checks.positive(reach=reach, clone_steps=clone_steps)
        self.trust, self.reach, self.clone_steps = trust, reach, clone_steps

    def build(self) -> None:
        pass


def advised_mean(values: Tensor, batch: Transitions) -> Tensor:
    """Of ``values [n]``, over the steps that have advice; 0 if none has."""
    assert batch.advice is not None
    known = batch.advice[:, 0].isfinite()
    return (values * known).sum() / known.sum().clamp(min=1)


def _advice(batch: Transitions) -> Tensor:
    assert batch.advice is not None
    return batch.advice.nan_to_num()


def squared_misses(actions: Tensor, batch: Transitions, spec: Spec) -> Tensor:
    """``[n]``: the mean of (a - advice)² over the numbers of ``actions [n, action_size]``."""
    return (actions - _advice(batch))[:, : spec.actions.numbers].square().mean(-1)


def choice_misses(policy: Policy, batch: Transitions, spec: Spec) -> Tensor:
    """``[n]``: -log π(advice) for one choice. Where choices are sampled, how many differ from the advice."""
    choices = policy(batch.features, **masking(batch.mask))
    if choices.actions is None:
        return -(choices.log_prob * _allowed(_advice(batch), batch)).sum(-1)
    expected = (choices.weight.unsqueeze(-1) * choices.actions).sum(-2)
    return (_advice(batch) * (1 - expected))[:, spec.actions.numbers :].sum(-1)


def value_misses(critic: Critic, batch: Transitions, spec: Spec) -> Tensor:
    """``[n]``: -log softmax(Q)(advice), which makes a greedy policy take it."""
    values, groups = critic.value(batch.features, None), spec.actions.groups
    values = values if batch.mask is None else values + FORBIDDEN * (1 - combined(batch.mask, groups))
    return -(values.log_softmax(-1) * combined(_allowed(_advice(batch), batch), groups)).sum(-1)


def _allowed(advice: Tensor, batch: Transitions) -> Tensor:
    """A controller knows nothing of masks."""
    return advice if batch.mask is None else advice * batch.mask


@torch.no_grad()
def action_slope(critic: Critic, features: Tensor, actions: Tensor, spec: Spec) -> Tensor:
    """The root mean square of ∂Q/∂a over an action's numbers, from a nudge each way in a random direction."""
    numbers = spec.actions.numbers
    nudge = pad(NUDGE * torch.randn_like(actions[:, :numbers]).sign(), (0, spec.action_size - numbers))
    up, down = critic.value(features, torch.stack([actions + nudge, actions - nudge], 1)).float().unbind(-1)
    return ((up - down).square().mean() / numbers).sqrt() / (2 * NUDGE)


@torch.no_grad()
def critic_error(critic: Critic, batch: Transitions) -> Tensor:
    """The root mean square of Q(x, a) less the ``batch``'s target."""
    assert batch.target is not None and batch.target_mass is not None
    value = critic.value(batch.features, batch.action.unsqueeze(-2))[:, 0]
    return ((value - (batch.target * batch.target_mass).sum(-1)).square().mean() + 1e-12).sqrt()
