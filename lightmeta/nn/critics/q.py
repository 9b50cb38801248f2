"""Action-value functions."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, mse_loss

from lightmeta.nn.layers import StackedMLP
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spec import Spec


class Critic(Part):
    """What an actor-critic method needs of its critic.

    ``actions`` are ``[..., choices, action_size]``, or ``None`` for every discrete action in order.
    A return is described by weighted atoms, of which a plain critic has one: its mean.
    """

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int]) -> None:
        """Create the layers."""
        raise NotImplementedError

    def value(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """What the policy should maximise, ``[..., choices]``."""
        raise NotImplementedError

    def atoms(self, features: Tensor, actions: Tensor | None) -> tuple[Tensor, Tensor]:
        """The return to bootstrap from, and the mass of each atom; both ``[..., choices, atoms]``."""
        value = self.value(features, actions).unsqueeze(-1)
        return value, torch.ones_like(value)

    def means(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """Each member's expected return, ``[members, ..., choices]``. Only CQL needs it."""
        raise NotImplementedError

    def loss(self, features: Tensor, action: Tensor, target: Tensor, mass: Tensor) -> Tensor:
        """The loss of the taken ``action [..., action_size]`` against ``target`` and ``mass [..., n]``."""
        raise NotImplementedError


class QCritic(Critic):
    """An ensemble of Q-functions, computed as one batched product. Its value is their minimum.

    Args:
        members: How many Q-functions there are.
        layer_norm: Normalise each hidden layer, which steadies learning at many updates per step.
        dropout: The share of hidden units dropped in every update, targets included, as in DroQ.
        error: The regression loss.
        dueling: For one Discrete choice, learn the state's value apart from each action's advantage.
    """

    def __init__(
        self,
        *,
        members: int = 2,
        layer_norm: bool = False,
        dropout: float = 0.0,
        error: Literal["squared", "huber"] = "squared",
        dueling: bool = False,
    ) -> None:
        super().__init__()
        checks.positive(members=members)
        checks.one_of(["squared", "huber"], error=error)
        checks.fraction(dropout=dropout)
        self.members, self.layer_norm, self.dropout, self.dueling = members, layer_norm, dropout, dueling
        self.error = mse_loss if error == "squared" else huber_loss

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int]) -> None:
        self.discrete = spec.discrete
        inputs, outputs = (0, spec.action_size + self.dueling) if spec.discrete else (spec.action_size, 1)
        self.network = self.new_network(feature_size + inputs, hidden_sizes, outputs)

    def new_network(self, inputs: int, hidden_sizes: Sequence[int], outputs: int) -> nn.Module:
        """From ``[..., inputs]`` to ``[members, ..., outputs]``."""
        return StackedMLP(
            self.members, inputs, hidden_sizes, outputs, layer_norm=self.layer_norm, dropout=self.dropout
        )

    def forward(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """Every member's Q, ``[members, ..., choices]``."""
        if self.discrete:
            values = self.network(features)
            if self.dueling:
                values = values[..., 1:] + (values[..., :1] - values[..., 1:].mean(-1, keepdim=True))
            return values if actions is None else (values.unsqueeze(-2) * actions).sum(-1)
        assert actions is not None
        features = features.unsqueeze(-2).expand(*actions.shape[:-1], -1)
        return self.network(torch.cat([features, actions], -1)).squeeze(-1)

    def value(self, features: Tensor, actions: Tensor | None) -> Tensor:
        return self(features, actions).min(0).values

    def means(self, features: Tensor, actions: Tensor | None) -> Tensor:
        return self(features, actions)

    def loss(self, features: Tensor, action: Tensor, target: Tensor, mass: Tensor) -> Tensor:
        q = self(features, action.unsqueeze(-2))
        return self.members * self.error(q, (target * mass).sum(-1, keepdim=True).expand_as(q))
