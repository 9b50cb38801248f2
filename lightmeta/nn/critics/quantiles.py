"""DSAC's distributional critic (Ma et al., 2020), with IQN's and FQF's fractions and TQC's truncation."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from lightmeta.errors import ConfigError
from lightmeta.functional.quantiles import Risk, midpoints, quantile_loss, risk_value
from lightmeta.nn.critics.q import Critic
from lightmeta.nn.layers import MLP, StackedMLP
from lightmeta.settings import checks
from lightmeta.spec import Spec

DEFAULT_LEVELS = {"neutral": 0.0, "cvar": 0.1, "var": 0.1, "wang": 0.75, "cpw": 0.71, "mean_std": 1.0}


class QuantileCritic(Critic):
    """An ensemble that learns the return's quantiles Z(s, a, τ). Its value is a risk measure of those.

    Args:
        members: How many networks there are.
        quantiles: How many fractions τ describe a distribution.
        fractions: ``fixed`` spaces them evenly, with one output each. ``iqn`` draws them for every row, and
            ``fqf`` learns where to put them; both feed τ to the network, which costs a pass for each.
        risk: What the policy maximises: the ``neutral`` mean, ``cvar``, ``var``, ``wang``, ``cpw`` or
            ``mean_std``.
        risk_level: η of that measure; by default 0.1, 0.1, 0.75, 0.71 and 1.
        risk_seeking: Use the measure's mirror image, which looks at the upper tail.
        kappa: κ, below which errors count as squared. Near the returns' spread it blurs the tails.
        truncation: TQC's k. The target pools the members' quantiles and drops the top k for each member,
            and the policy follows the members' mean. By default both take the members' minimum.
        layer_norm: Normalise each hidden layer.
        dropout: The share of hidden units dropped in every update.
        cosines: The length of τ's cosine features.
        fraction_learning_rate: The rate of ``fqf``'s fraction network.
    """

    def __init__(
        self,
        *,
        members: int = 2,
        quantiles: int = 32,
        fractions: Literal["fixed", "iqn", "fqf"] = "fixed",
        risk: Risk = "neutral",
        risk_level: float | None = None,
        risk_seeking: bool = False,
        kappa: float = 0.05,
        truncation: int | None = None,
        layer_norm: bool = False,
        dropout: float = 0.0,
        cosines: int = 32,
        fraction_learning_rate: float = 1e-5,
    ) -> None:
        super().__init__()
        checks.positive(members=members, quantiles=quantiles, kappa=kappa, cosines=cosines)
        checks.positive(fraction_learning_rate=fraction_learning_rate, risk_level=risk_level)
        checks.non_negative(truncation=truncation)
        checks.fraction(dropout=dropout, risk_level=risk_level if risk in ("cvar", "var") else None)
        checks.one_of(["fixed", "iqn", "fqf"], fractions=fractions)
        checks.one_of(get_args(Risk), risk=risk)
        if risk == "neutral" and (risk_level or risk_seeking):
            raise ConfigError("risk is neutral, so risk_level and risk_seeking do nothing. Name a measure.")
        if truncation is not None and truncation >= quantiles:
            raise ConfigError(f"truncation must be below the {quantiles} quantiles, but is {truncation}.")
        self.members, self.quantiles, self.fractions = members, quantiles, fractions
        self.risk, self.risk_level, self.risk_seeking = risk, risk_level or DEFAULT_LEVELS[risk], risk_seeking
        self.kappa, self.truncation, self.cosines = kappa, truncation, cosines
        self.layer_norm, self.dropout = layer_norm, dropout
        self.fraction_learning_rate = fraction_learning_rate

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int]) -> None:
        self.discrete = spec.discrete
        inputs = feature_size if spec.discrete else feature_size + spec.action_size
        outputs = spec.action_size if spec.discrete else 1
        network = partial(StackedMLP, self.members, layer_norm=self.layer_norm, dropout=self.dropout)

        if self.fractions == "fixed":
            self.head = network(inputs, hidden_sizes, outputs * self.quantiles)
            return
        *first, width = hidden_sizes[:-1] or hidden_sizes
        self.trunk, self.embedding = network(inputs, first, width), network(self.cosines, (), width)
        self.head = network(width, hidden_sizes[-1:], outputs)
        if self.fractions == "fqf":
            self.fraction_network = MLP(inputs, hidden_sizes, self.quantiles, output_scale=0.01)

    def learning_rates(self) -> dict[str, float | None]:
        return {"fraction_network": self.fraction_learning_rate}

    def _inputs(self, features: Tensor, actions: Tensor | None) -> Tensor:
        features = features.unsqueeze(-2)
        if self.discrete or actions is None:
            return features
        return torch.cat([features.expand(*actions.shape[:-1], -1), actions], -1)

    def _widths(self, inputs: Tensor) -> Tensor:
        if self.fractions == "fqf":
            return self.fraction_network(inputs.detach()).softmax(-1)
        shape = (*inputs.shape[:-1], self.quantiles)
        # Even outside training, so that an agent that acts on this critic is repeatable.
        if self.fractions == "fixed" or not self.training:
            return inputs.new_full(shape, 1 / self.quantiles)
        widths = torch.rand(shape, device=inputs.device) + 0.1
        return widths / widths.sum(-1, keepdim=True)

    def _values(self, inputs: Tensor, actions: Tensor | None, fractions: Tensor) -> Tensor:
        if self.fractions == "fixed":
            values = self.head(inputs).unflatten(-1, (-1, self.quantiles))
        else:
            frequencies = math.pi * torch.arange(1, self.cosines + 1, device=inputs.device)
            state, tau = self.trunk(inputs), self.embedding((fractions.unsqueeze(-1) * frequencies).cos())
            state, tau = layer_norm(state, state.shape[-1:]).relu(), layer_norm(tau, tau.shape[-1:]).sigmoid()
            values = self.head.each(state.unsqueeze(-2) * tau).transpose(-1, -2)
        if self.discrete and actions is not None:
            return (values * actions.unsqueeze(-1)).sum(-2)
        return values.flatten(-3, -2)

    def forward(self, features: Tensor, actions: Tensor | None) -> tuple[Tensor, Tensor]:
        """The quantiles ``[members, ..., choices, n]``, and their bins' widths ``[..., choices, n]``."""
        inputs = self._inputs(features, actions)
        widths = self._widths(inputs).detach()
        values = self._values(inputs, actions, midpoints(widths))
        return values, widths.expand(values.shape[1:])

    def value(self, features: Tensor, actions: Tensor | None) -> Tensor:
        values, widths = self(features, actions)
        worth = risk_value(values, widths, self.risk, self.risk_level, seeking=self.risk_seeking)
        return worth.min(0).values if self.truncation is None else worth.mean(0)

    def means(self, features: Tensor, actions: Tensor | None) -> Tensor:
        values, widths = self(features, actions)
        return (values * widths).sum(-1)

    def atoms(self, features: Tensor, actions: Tensor | None) -> tuple[Tensor, Tensor]:
        values, widths = self(features, actions)
        if self.truncation is None:
            return values.min(0).values, widths
        pooled, order = torch.cat(values.unbind(), -1).sort(-1)
        kept = self.members * (self.quantiles - self.truncation)
        mass = widths.gather(-1, order[..., :kept] % self.quantiles)
        return pooled[..., :kept], mass / mass.sum(-1, keepdim=True)

    def loss(self, features: Tensor, action: Tensor, target: Tensor, mass: Tensor) -> Tensor:
        actions = action.unsqueeze(-2)
        inputs = self._inputs(features, actions)
        widths = self._widths(inputs)
        fractions = midpoints(widths.detach())
        values = self._values(inputs, actions, fractions)
        errors = quantile_loss(values, fractions, target.unsqueeze(-2), mass.unsqueeze(-2), self.kappa)
        loss = self.members * errors.mean()
        if self.fractions != "fqf":
            return loss
        edges = widths.cumsum(-1)[..., :-1]
        with torch.no_grad():
            slope = 2 * self._values(inputs, actions, edges) - values[..., :-1] - values[..., 1:]
        # Worth 0, but its gradient is that of the Wasserstein error, ∂W/∂τ_i.
        return loss + ((edges - edges.detach()) * slope.mean(0)).sum(-1).mean()
