"""A policy with several modes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightmeta import checks
from lightmeta.functional import tanh_gaussian_log_prob
from lightmeta.nn.critics import Critic
from lightmeta.nn.layers import MLP
from lightmeta.nn.policies import LOG_STD_RANGE, Choices, Policy, choose, require_actions
from lightmeta.spec import Spec


class MixturePolicy(Policy):
    """a = tanh(u), with u from a mixture of Gaussians.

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
        require_actions(self, spec, discrete=False)
        self.sizes = [1, spec.action_size, 0 if self.std else spec.action_size]
        self.network = MLP(feature_size, hidden_sizes, self.components * sum(self.sizes), output_scale=0.01)
        # Components that start alike would get the same gradient, and stay alike.
        spread = torch.linspace(-1, 1, 2 * self.components + 1)[1::2]
        orders = torch.rand(self.components, spec.action_size).argsort(0)
        self.offsets: Tensor
        self.register_buffer("offsets", spread[orders])

    def mixture(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-weights ``[..., components]``, and μ and log σ ``[..., components, action_size]``."""
        outputs = self.network(features).unflatten(-1, (self.components, -1))
        logits, mean, log_std = outputs.split(self.sizes, -1)
        log_std = torch.full_like(mean, self.std).log() if self.std else (log_std - 0.7).clamp(*LOG_STD_RANGE)
        return logits.squeeze(-1).log_softmax(-1), mean + self.offsets, log_std

    def forward(self, features: Tensor) -> Choices:
        log_weight, mean, log_std = self.mixture(features)
        pre_tanh = mean + log_std.exp() * torch.randn_like(mean)
        # The density of each component's sample (axis -3) under each component (axis -2).
        sample, log_std = pre_tanh.unsqueeze(-2), log_std.unsqueeze(-3)
        densities = tanh_gaussian_log_prob(sample, (sample - mean.unsqueeze(-3)) / log_std.exp(), log_std)
        return Choices(
            pre_tanh.tanh(), log_weight.exp(), (log_weight.unsqueeze(-2) + densities).logsumexp(-1)
        )

    def act(self, features: Tensor, *, deterministic: bool) -> Tensor:
        log_weight, mean, log_std = self.mixture(features)
        pre_tanh = mean if deterministic else mean + log_std.exp() * torch.randn_like(mean)
        return (choose(log_weight, deterministic=deterministic).unsqueeze(-1) * pre_tanh).sum(-2).tanh()
