"""Policies that learn from a critic."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightmeta import checks
from lightmeta.errors import ConfigError
from lightmeta.functional import tanh_gaussian_log_prob
from lightmeta.nn.critics import Critic
from lightmeta.nn.layers import MLP
from lightmeta.nn.part import Part
from lightmeta.spec import Spec

LOG_STD_RANGE = (-5.0, 2.0)


class Choices(NamedTuple):
    """Weighted actions that stand for a policy in an expectation, with gradients to its weights.

    Attributes:
        actions: ``[..., choices, action_size]``, or ``None`` for every discrete action in order.
        weight: ``[..., choices]``, summing to 1.
        log_prob: ``[..., choices]``.
    """

    actions: Tensor | None
    weight: Tensor
    log_prob: Tensor

    def entropy(self) -> Tensor:
        """``[...]``; exact for discrete actions, and a one-sample estimate otherwise."""
        return -(self.weight * self.log_prob).sum(-1)


class Policy(Part):
    """What an actor-critic method needs of its policy. ``features`` are ``[..., feature_size]``."""

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        """Create the layers. ``critic`` is for policies that act on its values."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> Choices:
        raise NotImplementedError

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        """An action ``[..., action_size]``, in [-1, 1] or one-hot."""
        raise NotImplementedError

    def schedule(self, env_steps: int) -> None:
        """Set whatever follows a schedule. It must live in a tensor, or a captured update misses it."""


def require_actions(part: Part, spec: Spec, *, discrete: bool, setting: str = "policy") -> None:
    if spec.discrete != discrete:
        needed, found = ("Discrete", "Box") if discrete else ("Box", "Discrete")
        raise ConfigError(
            f"{setting} is a {type(part).__name__}, which needs {needed} actions, but this env has {found} "
            f"actions. Set {setting} to null to get one that fits."
        )


class TanhGaussianPolicy(Policy):
    """a = tanh(μ + σε), for continuous actions.

    Args:
        spread: σ is ``learned`` from the features, learned but ``state_independent``, or ``fixed``.
        std: The initial σ, or the fixed one.
    """

    def __init__(
        self, *, spread: Literal["learned", "state_independent", "fixed"] = "learned", std: float = 1.0
    ) -> None:
        super().__init__()
        checks.one_of(["learned", "state_independent", "fixed"], spread=spread)
        low, high = (math.exp(limit) for limit in LOG_STD_RANGE)
        if not low <= std <= high:
            raise ConfigError(f"std must be between {low:.3f} and {high:.2f}, but is {std}.")
        self.spread, self.std = spread, std

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        require_actions(self, spec, discrete=False)
        heads = 2 if self.spread == "learned" else 1
        self.network = MLP(feature_size, hidden_sizes, heads * spec.action_size, output_scale=0.01)
        initial = torch.full((spec.action_size,), math.log(self.std))
        self.log_std = nn.Parameter(initial, requires_grad=self.spread == "state_independent")

    def mean_and_log_std(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """μ and log σ before the tanh, each ``[..., action_size]``."""
        if self.spread != "learned":
            mean = self.network(features)
            return mean, self.log_std.clamp(*LOG_STD_RANGE).expand_as(mean)
        mean, log_std = self.network(features).chunk(2, -1)
        return mean, (log_std + self.log_std).clamp(*LOG_STD_RANGE)

    def forward(self, features: Tensor) -> Choices:
        mean, log_std = self.mean_and_log_std(features)
        noise = torch.randn_like(mean)
        pre_tanh = mean + log_std.exp() * noise
        log_prob = tanh_gaussian_log_prob(pre_tanh, noise, log_std).unsqueeze(-1)
        return Choices(pre_tanh.tanh().unsqueeze(-2), torch.ones_like(log_prob), log_prob)

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        mean, log_std = self.mean_and_log_std(features)
        return (mean if deterministic else mean + log_std.exp() * torch.randn_like(mean)).tanh()


def one_hot_argmax(scores: Tensor) -> Tensor:
    """The one-hot row of the highest of ``scores [..., n]``."""
    return (torch.arange(scores.shape[-1], device=scores.device) == scores.argmax(-1, keepdim=True)).float()


def choose(logits: Tensor, *, deterministic: bool) -> Tensor:
    """The likeliest one-hot action, or a sample by the Gumbel-max trick."""
    return one_hot_argmax(logits if deterministic else logits - (-torch.rand_like(logits).log()).log())


class CategoricalPolicy(Policy):
    """A softmax over discrete actions. Expectations over it are exact."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        require_actions(self, spec, discrete=True)
        self.network = MLP(feature_size, hidden_sizes, spec.action_size, output_scale=0.01)

    def forward(self, features: Tensor) -> Choices:
        log_prob = self.network(features).log_softmax(-1)
        return Choices(None, log_prob.exp(), log_prob)

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        return choose(self.network(features), deterministic=deterministic)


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
        # The method owns the critic: holding only its function keeps it out of this module's weights.
        self.value = critic.value
        self.register_buffer("epsilon", torch.ones(()))

    def schedule(self, env_steps: int) -> None:
        self.epsilon.fill_(1 - (1 - self.final_epsilon) * min(1, env_steps / self.decay_steps))

    @torch.no_grad()
    def forward(self, features: Tensor) -> Choices:
        greedy = one_hot_argmax(self.value(features, None))
        return Choices(None, greedy, torch.zeros_like(greedy))

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        values = self.value(features, None)
        if not deterministic:
            explores = torch.rand_like(values[..., :1]) < self.epsilon
            values = torch.where(explores, torch.rand_like(values), values)
        return one_hot_argmax(values)
