"""Policies that learn from a critic."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from lightmeta.errors import ConfigError
from lightmeta.functional.choices import combined, one_hot_argmax, separated
from lightmeta.nn.critics.q import Critic
from lightmeta.nn.layers import MLP
from lightmeta.nn.part import Part
from lightmeta.nn.policies.head import (
    LOG_STD_RANGE,
    Choices,
    Factor,
    Head,
    Softmaxes,
    TanhNormal,
    require_actions,
)
from lightmeta.settings import checks
from lightmeta.spec import Spec


class Policy(Part):
    """What an actor-critic method needs of its policy. ``features`` are ``[..., feature_size]``.

    ``mask [..., action_size]`` is 0 on the choices that are not allowed. It comes only if the env has one.
    """

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        """Create the layers. ``critic`` is for policies that act on its values."""
        raise NotImplementedError

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Choices:
        raise NotImplementedError

    def act(self, features: Tensor, *, deterministic: bool, mask: Tensor | None = None) -> Tensor:
        """An action ``[..., action_size]``: numbers in [-1, 1], and then one-hot choices."""
        raise NotImplementedError

    def schedule(self, env_steps: int) -> None:
        """Set whatever follows a schedule. It must live in a tensor, or a captured update misses it."""


class _HeadPolicy(Policy):
    layer_norm = False

    def new_network(self, inputs: int, hidden_sizes: Sequence[int], outputs: int) -> nn.Module:
        return MLP(inputs, hidden_sizes, outputs, layer_norm=self.layer_norm, output_scale=0.01)

    def head(self, features: Tensor, mask: Tensor | None = None) -> Head:
        """The distribution over actions."""
        raise NotImplementedError

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Choices:
        return self.head(features, mask).choices()

    def act(self, features: Tensor, *, deterministic: bool, mask: Tensor | None = None) -> Tensor:
        return self.head(features, mask).act(deterministic=deterministic)


class NumbersPolicy(_HeadPolicy):
    """A subclass's distribution over an action's numbers, times a softmax for each of its choices."""

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        require_actions(self, spec, discrete=False)
        self.groups = spec.actions.groups
        if self.groups:
            self.choice_network = self.new_network(feature_size, hidden_sizes, sum(self.groups))

    def numbers(self, features: Tensor) -> Factor:
        raise NotImplementedError

    def head(self, features: Tensor, mask: Tensor | None = None) -> Head:
        choices = [Softmaxes(self.choice_network(features), self.groups, mask)] if self.groups else []
        return Head(self.numbers(features), *choices)


class TanhGaussianPolicy(NumbersPolicy):
    """a = tanh(μ + σε), for an action's numbers. Any choices beside them get a softmax each.

    Args:
        spread: σ is ``learned`` from the features, learned but ``state_independent``, or ``fixed``.
        std: The initial σ, or the fixed one.
        layer_norm: Normalise each hidden layer.
    """

    def __init__(
        self,
        *,
        spread: Literal["learned", "state_independent", "fixed"] = "learned",
        std: float = 1.0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        checks.one_of(["learned", "state_independent", "fixed"], spread=spread)
        low, high = (math.exp(limit) for limit in LOG_STD_RANGE)
        if not low <= std <= high:
            raise ConfigError(f"std must be between {low:.3f} and {high:.2f}, but is {std}.")
        self.spread, self.std, self.layer_norm = spread, std, layer_norm

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        super().build(feature_size, spec, hidden_sizes, critic)
        heads, size = 2 if self.spread == "learned" else 1, spec.actions.numbers
        self.network = self.new_network(feature_size, hidden_sizes, heads * size)
        initial = torch.full((size,), math.log(self.std))
        self.log_std = nn.Parameter(initial, requires_grad=self.spread == "state_independent")

    def mean_and_log_std(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """μ and log σ before the tanh, each ``[..., numbers]``."""
        if self.spread != "learned":
            mean = self.network(features)
            return mean, self.log_std.clamp(*LOG_STD_RANGE).expand_as(mean)
        mean, log_std = self.network(features).chunk(2, -1)
        return mean, (log_std + self.log_std).clamp(*LOG_STD_RANGE)

    def numbers(self, features: Tensor) -> Factor:
        return TanhNormal(*self.mean_and_log_std(features))


class CategoricalPolicy(_HeadPolicy):
    """A softmax for each choice. Expectations over a single one are exact, and several are sampled."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        require_actions(self, spec, discrete=True)
        self.groups = spec.actions.groups
        self.network = self.new_network(feature_size, hidden_sizes, spec.action_size)

    def head(self, features: Tensor, mask: Tensor | None = None) -> Head:
        return Head(Softmaxes(self.network(features), self.groups, mask))


class EpsilonGreedyPolicy(Policy):
    """The critic's best discrete action, or with probability ε a random one.

    It has no weights and no entropy, so an actor-critic method with this policy is double DQN.

    Args:
        final_epsilon: Where ε ends, having started at 1.
        decay_steps: The environment steps over which ε falls.
    """

    epsilon: Tensor

    def __init__(self, *, final_epsilon: float = 0.05, decay_steps: int = 10_000) -> None:
        super().__init__()
        checks.fraction(final_epsilon=final_epsilon)
        checks.positive(decay_steps=decay_steps)
        self.final_epsilon, self.decay_steps = final_epsilon, decay_steps

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        require_actions(self, spec, discrete=True)
        if not critic.lists_actions(spec):
            raise ConfigError(
                "policy is an EpsilonGreedyPolicy, which needs one Discrete choice, but this env's actions "
                "hold several. Set policy to null to get one that fits, or use a QCritic with combinations."
            )
        # The method owns the critic: holding only its function keeps it out of this module's weights.
        self.value, self.groups = critic.value, spec.actions.groups
        self.register_buffer("epsilon", torch.ones(()))

    def schedule(self, env_steps: int) -> None:
        self.epsilon.fill_(1 - (1 - self.final_epsilon) * min(1, env_steps / self.decay_steps))

    @torch.no_grad()
    def forward(self, features: Tensor, mask: Tensor | None = None) -> Choices:
        greedy = self._best(self.value(features, None), mask)
        return Choices(None, greedy, torch.zeros_like(greedy))

    def act(self, features: Tensor, *, deterministic: bool, mask: Tensor | None = None) -> Tensor:
        values = self.value(features, None)
        if not deterministic:
            explores = torch.rand_like(values[..., :1]) < self.epsilon
            values = torch.where(explores, torch.rand_like(values), values)
        return separated(self._best(values, mask), self.groups)

    def _best(self, values: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            values = values.masked_fill(combined(mask, self.groups) == 0, -math.inf)
        return one_hot_argmax(values)
