"""Critics of (s, a, g, τ), where τ counts the steps that are left after this one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, huber_loss, logsigmoid

from lightmeta.nn.layers import StackedMLP
from lightmeta.nn.part import Part
from lightmeta.settings import checks


class GoalCritic(Part):
    """An ensemble that foresees how τ + 1 steps of heading for a goal will end.

    What it learns is an *outlook* ``[..., n]``. At τ = 0 that is ``on_arrival``, and otherwise the next
    step's outlook. Points are given from the current one, in the units of a ``GoalSpace``.

    Args:
        members: The size of the ensemble. Its least hopeful member counts.
    """

    def __init__(self, *, members: int = 2) -> None:
        super().__init__()
        checks.positive(members=members)
        self.members = members

    def build(self, input_size: int, hidden_sizes: Sequence[int], goal_size: int) -> None:
        """Create the layers."""
        raise NotImplementedError

    def outlook(self, inputs: Tensor, to_goal: Tensor) -> Tensor:
        """The outlook for ``inputs``, which hold s, a, g and τ, and for ``to_goal`` g - φ(s)."""
        raise NotImplementedError

    def on_arrival(self, to_goal: Tensor, radius: Tensor) -> Tensor:
        """The outlook once no step is left, and ``to_goal`` is still to go."""
        raise NotImplementedError

    def value(self, inputs: Tensor, to_goal: Tensor) -> Tensor:
        """What the actor maximises, ``[...]``."""
        raise NotImplementedError

    def log_reach(self, inputs: Tensor, to_goal: Tensor, radius: Tensor) -> Tensor:
        """The log-probability ``[...]`` of ending within ``radius`` of the goal."""
        raise NotImplementedError

    def loss(self, inputs: Tensor, to_goal: Tensor, target: Tensor) -> Tensor:
        """The loss against the ``target`` outlook."""
        raise NotImplementedError


class DistanceCritic(GoalCritic):
    """Q = -|f - g| on each axis, where f is the point at which the agent will be (Pong et al., 2018).

    Its outlook is Q, followed by g - f. The loss of Q alone would leave open on which side of g f lies.

    Args:
        prediction_weight: The weight of the loss on g - f, for planners that read f as a place.
    """

    def __init__(self, *, members: int = 2, prediction_weight: float = 1.0) -> None:
        super().__init__(members=members)
        checks.non_negative(prediction_weight=prediction_weight)
        self.prediction_weight = prediction_weight

    def build(self, input_size: int, hidden_sizes: Sequence[int], goal_size: int) -> None:
        self.network = StackedMLP(self.members, input_size, hidden_sizes, goal_size)

    def miss(self, inputs: Tensor, to_goal: Tensor) -> Tensor:
        """Each member's g - f, ``[members, ..., goal_size]``."""
        return to_goal - self.network(inputs)

    def outlook(self, inputs: Tensor, to_goal: Tensor) -> Tensor:
        miss = self.miss(inputs, to_goal)
        return torch.cat([-miss.abs().amax(0), miss.mean(0)], -1)

    def on_arrival(self, to_goal: Tensor, radius: Tensor) -> Tensor:
        return torch.cat([-to_goal.abs(), to_goal], -1)

    def value(self, inputs: Tensor, to_goal: Tensor) -> Tensor:
        return -self.miss(inputs, to_goal).abs().sum(-1).amax(0)

    def log_reach(self, inputs: Tensor, to_goal: Tensor, radius: Tensor) -> Tensor:
        # A soft 1[‖Q‖ < ε].
        return logsigmoid(4 * (1 - self.miss(inputs, to_goal).norm(dim=-1).amax(0) / radius))

    def loss(self, inputs: Tensor, to_goal: Tensor, target: Tensor) -> Tensor:
        miss = self.miss(inputs, to_goal)
        q, signed = (part.expand_as(miss) for part in target.chunk(2, -1))
        return huber_loss(-miss.abs(), q) + self.prediction_weight * huber_loss(miss, signed)


class ReachabilityCritic(GoalCritic):
    """β, the probability of ending within ``goal_radius``, learned by cross-entropy. Its value is log β."""

    def build(self, input_size: int, hidden_sizes: Sequence[int], goal_size: int) -> None:
        self.network = StackedMLP(self.members, input_size, hidden_sizes, 1)

    def outlook(self, inputs: Tensor, to_goal: Tensor) -> Tensor:
        return self.network(inputs).amin(0).sigmoid()

    def on_arrival(self, to_goal: Tensor, radius: Tensor) -> Tensor:
        return (to_goal.norm(dim=-1, keepdim=True) < radius).float()

    def value(self, inputs: Tensor, to_goal: Tensor) -> Tensor:
        return logsigmoid(self.network(inputs).amin(0).squeeze(-1))

    def log_reach(self, inputs: Tensor, to_goal: Tensor, radius: Tensor) -> Tensor:
        return self.value(inputs, to_goal)

    def loss(self, inputs: Tensor, to_goal: Tensor, target: Tensor) -> Tensor:
        logits = self.network(inputs)
        return binary_cross_entropy_with_logits(logits, target.expand_as(logits))
