"""Action-value functions."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, mse_loss

from lightmeta.errors import ConfigError
from lightmeta.functional.choices import combined
from lightmeta.nn.layers import StackedMLP
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spec import Spec

MOST_OUTPUTS = 2**16


class Critic(Part):
    """What an actor-critic method needs of its critic.

    ``actions`` are ``[..., choices, action_size]``, or ``None`` for every discrete action in order.
    A return is described by weighted atoms, of which a plain critic has one: its mean.

    Attributes:
        combinations: Whether ``None`` also serves for several choices, and then means each combination.
    """

    combinations = False

    def lists_actions(self, spec: Spec) -> bool:
        """Whether it gives the value of every action at once."""
        return spec.discrete or (self.combinations and not spec.actions.numbers)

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
    """An ensemble of Q-functions, computed as one batched product.

    Args:
        members: How many Q-functions there are.
        layer_norm: Normalise each hidden layer, which steadies learning at many updates per step.
        dropout: The share of hidden units dropped in every update, targets included, as in DroQ.
        error: The regression loss.
        dueling: Where each action has an output, learn the state's value apart from their advantages.
        combinations: For actions of only choices, give each combination of them an output, as the values of
            one Discrete choice have.
        pessimism: Where the value lies between the members' mean, at 0, and their minimum, at 1.
    """

    groups: Sequence[int] = ()

    def __init__(
        self,
        *,
        members: int = 2,
        layer_norm: bool = False,
        dropout: float = 0.0,
        error: Literal["squared", "huber"] = "squared",
        dueling: bool = False,
        combinations: bool = False,
        pessimism: float = 1.0,
    ) -> None:
        super().__init__()
        checks.positive(members=members)
        checks.one_of(["squared", "huber"], error=error)
        checks.fraction(dropout=dropout, pessimism=pessimism)
        checks.unused("with one member", pessimism=members == 1 and pessimism != 1)
        self.pessimism = pessimism
        self.members, self.layer_norm, self.dropout, self.dueling = members, layer_norm, dropout, dueling
        self.error, self.combinations = mse_loss if error == "squared" else huber_loss, combinations

    def build(self, feature_size: int, spec: Spec, hidden_sizes: Sequence[int]) -> None:
        self.discrete, self.groups = self.lists_actions(spec), spec.actions.groups
        if self.discrete and not spec.discrete and (count := math.prod(self.groups)) > MOST_OUTPUTS:
            raise ConfigError(f"combinations is on, but this env's choices have {count:,}. Turn it off.")
        inputs, outputs = (
            (0, math.prod(self.groups) + self.dueling) if self.discrete else (spec.action_size, 1)
        )
        self.network = self.new_network(feature_size + inputs, hidden_sizes, outputs)

    def new_network(self, inputs: int, hidden_sizes: Sequence[int], outputs: int) -> nn.Module:
        """From ``[..., inputs]`` to ``[members, ..., outputs]``."""
        return StackedMLP(
            self.members, inputs, hidden_sizes, outputs, layer_norm=self.layer_norm, dropout=self.dropout
        )

    def forward(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """Every member's Q, ``[members, ..., choices]``."""
        if self.discrete:
            return self.listed(self.action_values(self.network(features)), actions)
        return self.paired(features, actions).squeeze(-1)

    def action_values(self, outputs: Tensor) -> Tensor:
        """The values of every action, from the ``outputs [..., n]`` of a network that lists them."""
        if not self.dueling:
            return outputs
        return outputs[..., 1:] + (outputs[..., :1] - outputs[..., 1:].mean(-1, keepdim=True))

    def paired(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """The outputs ``[members, ..., choices, n]`` of a network that reads the action as an input."""
        assert actions is not None
        features = features.unsqueeze(-2).expand(*actions.shape[:-1], -1)
        return self.network(torch.cat([features, actions], -1))

    def listed(self, values: Tensor, actions: Tensor | None) -> Tensor:
        """Those of ``actions``, among the ``values [members, ..., n]`` of every action."""
        return values if actions is None else (values.unsqueeze(-2) * combined(actions, self.groups)).sum(-1)

    def value(self, features: Tensor, actions: Tensor | None) -> Tensor:
        values = self(features, actions)
        least = values.min(0).values
        return least if self.pessimism == 1 else values.mean(0).lerp(least, self.pessimism)

    def means(self, features: Tensor, actions: Tensor | None) -> Tensor:
        return self(features, actions)

    def loss(self, features: Tensor, action: Tensor, target: Tensor, mass: Tensor) -> Tensor:
        q = self(features, action.unsqueeze(-2))
        return self.members * self.error(q, (target * mass).sum(-1, keepdim=True).expand_as(q))
