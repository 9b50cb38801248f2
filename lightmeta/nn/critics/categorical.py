"""Action values as classification (Imani and White, 2018; Farebrother et al., 2024)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightmeta.errors import ConfigError
from lightmeta.functional.choices import combined
from lightmeta.functional.two_hot import symexp, symlog
from lightmeta.nn.critics.q import QCritic
from lightmeta.settings import checks
from lightmeta.spec import Spec

# The target's σ, and the room for it beyond the limit, in bins.
BLUR, MARGIN = 0.75, 3
# Makes the loss about as large as a squared error of normalised returns, beside others on one memory.
LOSS_SCALE = 0.1
LEAST_BINS = 25


class CategoricalCritic(QCritic):
    """Each Q is the mean of a softmax over bins, which learns a Gaussian around its target (HL-Gauss).

    A rare, far target then pulls no harder than a near one. The bins are even after symlog.

    Args:
        bins: How many there are.
        limit: The greatest value, and minus the least. Targets are clipped to it, so normalise the returns.
    """

    edges: Tensor
    centres: Tensor

    def __init__(
        self,
        *,
        members: int = 2,
        layer_norm: bool = False,
        dueling: bool = False,
        combinations: bool = False,
        bins: int = 71,
        limit: float = 100.0,
    ) -> None:
        super().__init__(members=members, layer_norm=layer_norm, dueling=dueling, combinations=combinations)
        checks.positive(bins=bins, limit=limit)
        if bins < LEAST_BINS:
            raise ConfigError(f"bins must be at least {LEAST_BINS}, but is {bins}.")
        self.bins, self.limit, self.width = bins, limit, 2 * math.log1p(limit) / (bins - 2 * MARGIN)

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int]) -> None:
        super().build(feature_size, spec, hidden_sizes)
        edges = self.width * (torch.arange(self.bins + 1) - self.bins / 2)
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("centres", symexp((edges[1:] + edges[:-1]) / 2), persistent=False)

    def new_network(self, inputs: int, hidden_sizes: Sequence[int], outputs: int) -> torch.nn.Module:
        return super().new_network(inputs, hidden_sizes, outputs * self.bins)

    def logits(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """``[members, ..., choices, bins]``: of every action if it lists them, and else of ``actions``."""
        if self.discrete:
            logits = self.network(features).unflatten(-1, (-1, self.bins))
            return logits[..., 1:, :] + logits[..., :1, :] if self.dueling else logits
        return self.paired(features, actions)

    def forward(self, features: Tensor, actions: Tensor | None) -> Tensor:
        values = (self.logits(features, actions).softmax(-1) * self.centres).sum(-1)
        return self.listed(values, actions) if self.discrete else values

    def shares(self, target: Tensor) -> Tensor:
        """What each bin should hold, ``[..., bins]``, for ``target [..., 1]``. That is also their mean."""
        target = target.clamp(-self.limit, self.limit)
        shares = ((self.edges - symlog(target)) / (math.sqrt(2) * BLUR * self.width)).erf().diff(dim=-1) / 2
        # Outer bins are wider, so a Gaussian's mean lies too far out. Bootstrapping would compound that.
        mean = (shares * self.centres).sum(-1, keepdim=True) / shares.sum(-1, keepdim=True)
        offset = self.centres - mean
        tilt = (target - mean) / (shares * offset.square()).sum(-1, keepdim=True)
        shares = shares * (1 + tilt * offset).clamp(min=0)
        return shares / shares.sum(-1, keepdim=True)

    def loss(self, features: Tensor, action: Tensor, target: Tensor, mass: Tensor) -> Tensor:
        logits = self.logits(features, action.unsqueeze(-2))
        taken = logits * combined(action, self.groups).unsqueeze(-1) if self.discrete else logits
        shares = self.shares((target * mass).sum(-1, keepdim=True))
        return -LOSS_SCALE * (shares * taken.sum(-2).log_softmax(-1)).sum((0, -1)).mean()
