"""Policies that learn from the likelihood of their own actions, as in PPO and Dreamer."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightmeta import checks
from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.nn.part import Part
from lightmeta.nn.policies import LOG_STD_RANGE, choose, require_actions
from lightmeta.spec import Spec


class Actor(Part):
    """What PPO and Dreamer need of a policy. ``features`` are ``[..., feature_size]``."""

    def build(self, spec: Spec, new_network: Callable[[int], nn.Module]) -> None:
        """Create the layers. ``new_network(n)`` makes the method's kind of network, with n outputs."""
        raise NotImplementedError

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

    def build(self, spec: Spec, new_network: Callable[[int], nn.Module]) -> None:
        require_actions(self, spec, discrete=False, setting="actor")
        self.network = new_network(spec.action_size)
        self.log_std = nn.Parameter(torch.full((spec.action_size,), math.log(self.std)))

    def distribution(self, features: Tensor) -> Gaussian:
        return Gaussian(self.network(features), (2 * self.log_std.clamp(*LOG_STD_RANGE)).exp())

    def forward(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        distribution = self.distribution(features)
        log_prob = distribution.log_prob(action)
        return log_prob, distribution.entropy().expand_as(log_prob)

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        return self.distribution(features).mean if deterministic else self.distribution(features).sample()


class BoundedGaussianActor(GaussianActor):
    """DreamerV3's Gaussian: its mean lies in [-1, 1], and its spread depends on the features.

    Args:
        min_std: The least σ.
        max_std: The greatest σ, near which it starts.
    """

    def __init__(self, *, min_std: float = 0.1, max_std: float = 1.0) -> None:
        checks.positive(min_std=min_std, max_std=max_std)
        if min_std > max_std:
            raise ConfigError(f"min_std must be at most max_std, {max_std}, but is {min_std}.")
        super().__init__(std=max_std)
        self.min_std = min_std

    def build(self, spec: Spec, new_network: Callable[[int], nn.Module]) -> None:
        require_actions(self, spec, discrete=False, setting="actor")
        self.network = new_network(2 * spec.action_size)

    def distribution(self, features: Tensor) -> Gaussian:
        mean, spread = self.network(features).chunk(2, -1)
        return Gaussian(
            mean.tanh(), (self.min_std + (self.std - self.min_std) * (spread + 2).sigmoid()).square()
        )


class CategoricalActor(Actor):
    """A softmax over discrete actions."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, spec: Spec, new_network: Callable[[int], nn.Module]) -> None:
        require_actions(self, spec, discrete=True, setting="actor")
        self.network = new_network(spec.action_size)

    def forward(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.network(features).log_softmax(-1)
        return (log_probs * action).sum(-1), -(log_probs.exp() * log_probs).sum(-1)

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        return choose(self.network(features), deterministic=deterministic)
