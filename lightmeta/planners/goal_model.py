"""What a planner needs to know to reach a goal, and the base of the planners that do."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from lightmeta.planners.base import Planner

Plan = dict[str, Tensor]
"""A planner's memory. Every tensor has the envs as its first axis."""


class GoalModel(nn.Module):
    """Foresees where heading for a goal leads. A ``TDM`` provides one; subclass it for known dynamics.

    A *point* is a place in goal space. τ, ``steps_left``, counts the steps after the current one. The
    leading axes of all arguments broadcast. By default a state is its own point.

    Args:
        visited: ``[n, state_size]``, states that the agent has been in. Their points are the *landmarks*.
        radius: How near to a point counts as reaching it.
        max_steps_left: The largest τ that it knows.
        cost_weights: ``[goal_size]``, how much each axis counts in ``cost``.
    """

    def __init__(
        self,
        *,
        action_size: int,
        visited: Tensor,
        radius: float,
        max_steps_left: int,
        cost_weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.action_size, self.visited = action_size, visited
        self.radius, self.max_steps_left = radius, max_steps_left
        self.cost_weights = torch.ones_like(self.landmarks[0]) if cost_weights is None else cost_weights

    @property
    def landmarks(self) -> Tensor:
        return self.achieved(self.visited)

    def policy(self, state: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        """π(s, g, τ), ``[..., action_size]``."""
        raise NotImplementedError

    def predict(self, state: Tensor, action: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        """f(s, a, g, τ), the point after ``action`` and τ steps of the policy."""
        raise NotImplementedError

    def value(self, state: Tensor, action: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        """Σ_i Q_i(s, a, g, τ), or whatever else the policy maximises; ``[...]``."""
        return -(self.predict(state, action, goal, steps_left) - goal).abs().sum(-1)

    def log_reach(self, state: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        """log β(s, π(s, g, τ), g, τ), ``[...]``."""
        return ((self.follow(state, goal, steps_left) - goal).norm(dim=-1) < self.radius).log()

    def follow(self, state: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        """The point after τ + 1 steps of the policy."""
        return self.predict(state, self.policy(state, goal, steps_left), goal, steps_left)

    def achieved(self, state: Tensor) -> Tensor:
        """φ(s)."""
        return state

    def moved_to(self, state: Tensor, point: Tensor) -> Tensor:
        """The state to expect at ``point``, given a state elsewhere."""
        return point + 0 * state

    def cost(self, point: Tensor, goal: Tensor) -> Tensor:
        """c, the task's cost ``[...]`` of being at ``point``: its weighted squared distance from ``goal``."""
        return (self.cost_weights * (point - goal).square()).sum(-1)


class GoalPlanner(Planner):
    """Chooses the next action towards a goal, for a batch of envs.

    Attributes:
        needs_prediction: Whether it calls the model's ``predict``, which a classifier cannot offer.
        stride: The steps between the points of a plan.
    """

    needs_prediction = True
    stride: int | None = None

    def build(self, model: GoalModel) -> None:
        """Create the layers, if it learns."""

    def survey(self, model: GoalModel) -> Plan:
        """Whatever all envs and steps can share for as long as ``model`` stays as it is."""
        return {}

    def blank(self, model: GoalModel, envs: int) -> Plan:
        """The plan at an episode's start. All of it is zero."""
        return {"action": model.landmarks.new_zeros(envs, model.action_size)}

    @abstractmethod
    def forward(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        """The plan at ``state [envs, n]``, one step after ``plan``. Its ``action`` is the one to take."""

    def refresh(self, model: GoalModel) -> None:
        """Prepare for a round of updates, in which ``model`` has new landmarks."""

    def losses(self, model: GoalModel, state: Tensor, goal: Tensor) -> dict[str, Tensor]:
        """Its own networks' losses on a batch from replay. The model is frozen."""
        return {}

    def steps_between(self, model: GoalModel) -> int:
        """``stride``, which by default is as far as ``model`` sees."""
        return self.stride or model.max_steps_left + 1
