"""A policy with several modes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightmeta.functional.choices import choose
from lightmeta.functional.gaussians import tanh_gaussian_log_prob
from lightmeta.nn.critics.q import Critic
from lightmeta.nn.layers import MLP
from lightmeta.nn.policies.head import LOG_STD_RANGE, Choices, Factor
from lightmeta.nn.policies.soft import NumbersPolicy
from lightmeta.settings import checks
from lightmeta.spec import Spec


class MixturePolicy(NumbersPolicy):
    """a = tanh(u), with u from a mixture of Gaussians. Any choices beside those numbers get a softmax each.

    Expectations take one sample from every component, because a drawn component would pass no gradient to
    the weights. The deterministic action is the heaviest component's mean.

    Args:
        components: How many Gaussians there are.
        std: A fixed σ for all of them; by default it is learned.
    """

    def __init__(self, *, components: int = 4, std: float | None = None) -> None:
        super().__init__()
        checks.positive(components=components, std=std)
        self.components, self.std = components, std

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int], critic: Critic) -> None:
        super().build(feature_size, spec, hidden_sizes, critic)
        size = spec.actions.numbers
        self.sizes = [1, size, 0 if self.std else size]
        self.network = MLP(feature_size, hidden_sizes, self.components * sum(self.sizes), output_scale=0.01)
        # Components that start alike would get the same gradient, and stay alike.
        spread = torch.linspace(-1, 1, 2 * self.components + 1)[1::2]
        orders = torch.rand(self.components, size).argsort(0)
        self.offsets: Tensor
        self.register_buffer("offsets", spread[orders])

    def mixture(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-weights ``[..., components]``, and μ and log σ ``[..., components, numbers]``."""
        outputs = self.network(features).unflatten(-1, (self.components, -1))
        logits, mean, log_std = outputs.split(self.sizes, -1)
        log_std = torch.full_like(mean, self.std).log() if self.std else (log_std - 0.7).clamp(*LOG_STD_RANGE)
        return logits.squeeze(-1).log_softmax(-1), mean + self.offsets, log_std

    def numbers(self, features: Tensor) -> Factor:
        return _TanhMixture(*self.mixture(features))


class _TanhMixture(Factor):
    def __init__(self, log_weight: Tensor, mean: Tensor, log_std: Tensor) -> None:
        self.log_weight, self.mean, self.log_std, self.size = log_weight, mean, log_std, mean.shape[-1]

    def choices(self) -> Choices:
        log_weight, mean, log_std = self.log_weight, self.mean, self.log_std
        pre_tanh = mean + log_std.exp() * torch.randn_like(mean)
        # The density of each component's sample (axis -3) under each component (axis -2).
        sample, log_std = pre_tanh.unsqueeze(-2), log_std.unsqueeze(-3)
        densities = tanh_gaussian_log_prob(sample, (sample - mean.unsqueeze(-3)) / log_std.exp(), log_std)
        return Choices(
            pre_tanh.tanh(), log_weight.exp(), (log_weight.unsqueeze(-2) + densities).logsumexp(-1)
        )

    def mode(self) -> Tensor:
        return self._one_of(self.mean, deterministic=True)

    def sample(self) -> Tensor:
        return self._one_of(self.mean + self.log_std.exp() * torch.randn_like(self.mean), deterministic=False)

    def _one_of(self, pre_tanh: Tensor, *, deterministic: bool) -> Tensor:
        return (choose(self.log_weight, deterministic=deterministic).unsqueeze(-1) * pre_tanh).sum(-2).tanh()
