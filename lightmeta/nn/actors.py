"""Policies that learn from the likelihood of their own actions, as in PPO."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightmeta import checks
from lightmeta.functional import Gaussian
from lightmeta.nn.layers import MLP, orthogonal
from lightmeta.nn.part import Part
from lightmeta.nn.policies import LOG_STD_RANGE, choose, require_actions
from lightmeta.spec import Spec


class Actor(Part):
    """What an on-policy method needs of its policy. ``features`` are ``[..., feature_size]``."""

    def build(
        self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], activation: type[nn.Module]
    ) -> None:
        """Create the layers."""
        network = MLP(feature_size, hidden_sizes, spec.action_size, activation=activation)
        self.network = orthogonal(network, output_gain=0.01)

    def forward(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """log π(action | features) and the policy's entropy, each ``[...]``."""
        raise NotImplementedError

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        """An action ``[..., action_size]``."""
        raise NotImplementedError


class GaussianActor(Actor):
    """A Gaussian whose learned spread does not depend on the features. The env clips its actions.

    Args:
        std: The initial σ.
    """

    def __init__(self, *, std: float = 1.0) -> None:
        super().__init__()
        checks.positive(std=std)
        self.std = std

    def build(
        self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], activation: type[nn.Module]
    ) -> None:
        require_actions(self, spec, discrete=False, setting="actor")
        super().build(feature_size, spec, hidden_sizes, activation)
        self.log_std = nn.Parameter(torch.full((spec.action_size,), math.log(self.std)))

    def distribution(self, features: Tensor) -> Gaussian:
        return Gaussian(self.network(features), (2 * self.log_std.clamp(*LOG_STD_RANGE)).exp())

    def forward(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        distribution = self.distribution(features)
        log_prob = distribution.log_prob(action)
        return log_prob, distribution.entropy().expand_as(log_prob)

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        return self.network(features) if deterministic else self.distribution(features).sample()


class CategoricalActor(Actor):
    """A softmax over discrete actions."""

    def __init__(self) -> None:
        super().__init__()

    def build(
        self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], activation: type[nn.Module]
    ) -> None:
        require_actions(self, spec, discrete=True, setting="actor")
        super().build(feature_size, spec, hidden_sizes, activation)

    def forward(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.network(features).log_softmax(-1)
        return (log_probs * action).sum(-1), -(log_probs.exp() * log_probs).sum(-1)

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        return choose(self.network(features), deterministic=deterministic)
