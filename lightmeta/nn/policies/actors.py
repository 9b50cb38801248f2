"""Policies that learn from the likelihood of their own actions, as in PPO and Dreamer."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.nn.part import Part
from lightmeta.nn.policies.head import LOG_STD_RANGE, ClippedNormal, Head, Normal, Softmaxes, require_actions
from lightmeta.settings import checks
from lightmeta.spec import Spec


class Actor(Part):
    """What PPO and Dreamer need of a policy. ``features`` are ``[..., feature_size]``.

    ``mask [..., action_size]`` is 0 on the choices that are not allowed. It comes only if the env has one.
    """

    def build(self, spec: Spec, new_network: Callable[[int], nn.Module]) -> None:
        """Create the layers. ``new_network(n)`` makes the method's kind of network, with n outputs."""
        raise NotImplementedError

    def forward(self, features: Tensor, action: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """log π(action | features) and the policy's entropy, each ``[...]``."""
        raise NotImplementedError

    def act(self, features: Tensor, *, deterministic: bool, mask: Tensor | None = None) -> Tensor:
        """An action ``[..., action_size]``."""
        raise NotImplementedError


class _HeadActor(Actor):
    def head(self, features: Tensor, mask: Tensor | None = None) -> Head:
        """The distribution over actions."""
        raise NotImplementedError

    def forward(self, features: Tensor, action: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        head = self.head(features, mask)
        return head.log_prob(action), head.entropy()

    def act(self, features: Tensor, *, deterministic: bool, mask: Tensor | None = None) -> Tensor:
        return self.head(features, mask).act(deterministic=deterministic)


class GaussianActor(_HeadActor):
    """A Gaussian whose learned spread does not depend on the features. The env clips its actions.

    Any choices beside an action's numbers get a softmax each.

    Args:
        std: The initial σ.
        clipped: Likelihood and entropy are those of the action as the env clips it.
    """

    def __init__(self, *, std: float = 1.0, clipped: bool = False) -> None:
        super().__init__()
        checks.positive(std=std)
        self.std, self.clipped = std, clipped

    def build(self, spec: Spec, new_network: Callable[[int], nn.Module]) -> None:
        require_actions(self, spec, discrete=False, setting="actor")
        self._build_numbers(spec.actions.numbers, new_network)
        self.groups = spec.actions.groups
        if self.groups:
            self.choice_network = new_network(sum(self.groups))

    def _build_numbers(self, size: int, new_network: Callable[[int], nn.Module]) -> None:
        self.network = new_network(size)
        self.log_std = nn.Parameter(torch.full((size,), math.log(self.std)))

    def distribution(self, features: Tensor) -> Gaussian:
        """That of the action's numbers."""
        return Gaussian(self.network(features), (2 * self.log_std.clamp(*LOG_STD_RANGE)).exp())

    def head(self, features: Tensor, mask: Tensor | None = None) -> Head:
        choices = [Softmaxes(self.choice_network(features), self.groups, mask)] if self.groups else []
        numbers = ClippedNormal if self.clipped else Normal
        return Head(numbers(self.distribution(features)), *choices)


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

    def _build_numbers(self, size: int, new_network: Callable[[int], nn.Module]) -> None:
        self.network = new_network(2 * size)

    def distribution(self, features: Tensor) -> Gaussian:
        mean, spread = self.network(features).chunk(2, -1)
        return Gaussian(
            mean.tanh(), (self.min_std + (self.std - self.min_std) * (spread + 2).sigmoid()).square()
        )


class CategoricalActor(_HeadActor):
    """A softmax for each choice."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, spec: Spec, new_network: Callable[[int], nn.Module]) -> None:
        require_actions(self, spec, discrete=True, setting="actor")
        self.groups, self.network = spec.actions.groups, new_network(spec.action_size)

    def head(self, features: Tensor, mask: Tensor | None = None) -> Head:
        return Head(Softmaxes(self.network(features), self.groups, mask))
