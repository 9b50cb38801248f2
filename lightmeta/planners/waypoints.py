"""Planners that optimise a chain of points, tied together by a penalty on what the model cannot reach."""

from typing import Any, Literal

import torch
from torch import Tensor

from lightmeta.errors import ConfigError
from lightmeta.functional.descent import adam_descent, lbfgs_descent
from lightmeta.planners.actions import cheapest
from lightmeta.planners.goal_model import GoalModel, GoalPlanner, Plan
from lightmeta.settings import checks

MULTIPLIER_RANGE = (0.1, 1000.0)


class WaypointPlanner(GoalPlanner):
    """Plans ``waypoints``, lets the policy head for the first for ``stride`` steps, and plans again.

    Args:
        horizon: The waypoints in a plan.
        stride: The steps between them; null is as many as the model sees ahead.
    """

    def __init__(self, *, horizon: int, stride: int | None) -> None:
        super().__init__()
        checks.positive(horizon=horizon, stride=stride)
        self.horizon, self.stride = horizon, stride

    def blank(self, model: GoalModel, envs: int) -> Plan:
        zeros, points = model.landmarks.new_zeros, (envs, self.horizon, model.landmarks.shape[1])
        return super().blank(model, envs) | {"steps_left": zeros(envs), "waypoints": zeros(points)}

    def replan(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        """New ``waypoints [envs, horizon, goal_size]``, and whatever else has changed in ``plan``."""
        raise NotImplementedError

    def forward(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        due = plan["steps_left"] == 0
        if due.any():
            old = {name: value[due] for name, value in plan.items()}
            new = self.replan(model, survey, old, state[due], goal[due])
            plan = plan | {name: plan[name].index_put((due,), value) for name, value in new.items()}
        steps_left = torch.where(due, self.steps_between(model), plan["steps_left"]) - 1
        return plan | {"steps_left": steps_left, "action": self.first_action(model, plan, state, steps_left)}

    def first_action(self, model: GoalModel, plan: Plan, state: Tensor, steps_left: Tensor) -> Tensor:
        return model.policy(state, plan["waypoints"][:, 0], steps_left)


class ChainPlanner(WaypointPlanner):
    """Searches over chains ``[envs, candidates, horizon, n]``, whose links are a point and maybe an action.

    Args:
        multiplier: λ, the weight of ‖Q‖² against the cost.
        actions: ``free`` makes them part of the search, which needs a stride of 1. Otherwise they are the
            ``policy``'s.
    """

    def __init__(
        self,
        *,
        horizon: int = 3,
        stride: int | None = 1,
        multiplier: float = 10.0,
        actions: Literal["free", "policy"] = "policy",
    ) -> None:
        super().__init__(horizon=horizon, stride=stride)
        checks.positive(multiplier=multiplier)
        checks.one_of(["free", "policy"], actions=actions)
        if actions == "free" and stride != 1:
            raise ConfigError(f"actions can be free only with a stride of 1, not {stride}. Use policy.")
        self.multiplier, self.free_actions = multiplier, actions == "free"

    def blank(self, model: GoalModel, envs: int) -> Plan:
        actions = model.landmarks.new_zeros(envs, self.horizon, model.action_size * self.free_actions)
        return super().blank(model, envs) | {"actions": actions}

    def first_action(self, model: GoalModel, plan: Plan, state: Tensor, steps_left: Tensor) -> Tensor:
        if self.free_actions:
            return plan["actions"][:, 0]
        return super().first_action(model, plan, state, steps_left)

    def bounds(self, model: GoalModel) -> tuple[Tensor, Tensor]:
        """The least and the greatest link: points lie within ``radius`` of the landmarks' box."""
        low, high = model.landmarks.aminmax(dim=0)
        ones = low.new_ones(model.action_size * self.free_actions)
        return torch.cat([low - model.radius, -ones]), torch.cat([high + model.radius, ones])

    def as_plan(self, model: GoalModel, chain: Tensor) -> Plan:
        points, actions = chain.tensor_split([model.landmarks.shape[1]], -1)
        return {"waypoints": points, "actions": actions}

    def violation(self, model: GoalModel, state: Tensor, chains: Tensor) -> Tensor:
        """Σ_t ‖Q(s_{t-1}, a_{t-1}, φ(s_t), stride - 1)‖², ``[envs, candidates]``."""
        (points, actions), steps_left = self.as_plan(model, chains).values(), self.steps_between(model) - 1
        state = state[:, None, None].expand(*chains.shape[:2], 1, -1)
        before = torch.cat([state, model.moved_to(state, points[:, :, :-1])], 2)
        if not self.free_actions:
            actions = model.policy(before, points, steps_left)
        return (model.predict(before, actions, points, steps_left) - points).square().sum((2, 3))


class ImplicitShooting(ChainPlanner):
    """The best of random chains by c(s_H) + λ Σ_t ‖Q‖². It is weak beyond a few dimensions.

    Args:
        candidates: The chains in each plan.
        spread: Each point lies up to this many goal radii from the last, on each axis and for each step.
    """

    def __init__(self, *, candidates: int = 256, spread: float = 1.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.positive(candidates=candidates, spread=spread)
        self.candidates, self.spread = candidates, spread

    def replan(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        low, high = self.bounds(model)
        noise = 2 * torch.rand(len(state), self.candidates, self.horizon, len(low), device=state.device) - 1
        moves, actions = self.as_plan(model, noise).values()
        reach = self.spread * model.radius * self.steps_between(model)
        points = model.achieved(state)[:, None, None] + reach * moves.cumsum(2)
        chains = torch.cat([points, actions], -1).clamp(low, high)
        final = model.cost(chains[:, :, -1, : goal.shape[1]], goal.unsqueeze(1))
        cost = final + self.multiplier * self.violation(model, state, chains)
        return self.as_plan(model, cheapest(chains, cost))


class Collocation(ChainPlanner):
    """Descends Σ_t c(s_t) + λ Σ_t ‖Q‖² over the whole chain.

    The first plan starts with every point at the current one, and each later plan from the rest of the last.

    Args:
        optimizer: Bounded ``lbfgs``, or ``adam``.
        iterations: The optimizer's steps for each plan.
        rate: Adam's first step size, as a share of half the distance between the bounds.
        candidates: The particles. All but one start with noise of one goal radius.
        tolerance: If set, λ doubles after a waypoint was missed by more than this, and otherwise halves.
    """

    def __init__(
        self,
        *,
        optimizer: Literal["lbfgs", "adam"] = "lbfgs",
        iterations: int = 20,
        rate: float = 0.05,
        candidates: int = 1,
        tolerance: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        checks.one_of(["lbfgs", "adam"], optimizer=optimizer)
        checks.positive(iterations=iterations, rate=rate, candidates=candidates, tolerance=tolerance)
        self.optimizer, self.iterations, self.rate = optimizer, iterations, rate
        self.candidates, self.tolerance = candidates, tolerance

    def blank(self, model: GoalModel, envs: int) -> Plan:
        # A multiplier of 0 marks that there has been no plan yet.
        return super().blank(model, envs) | {"multiplier": model.landmarks.new_zeros(envs)}

    def warm_start(self, model: GoalModel, plan: Plan, state: Tensor) -> Tensor:
        """The chain ``[envs, horizon, n]`` that the descent starts from."""
        last = torch.cat([plan["waypoints"], plan["actions"]], -1)
        resting = torch.cat([model.achieved(state), torch.zeros_like(plan["actions"][:, 0])], -1).unsqueeze(1)
        shifted = torch.cat([last[:, 1:], last[:, -1:]], 1)
        return shifted.where(plan["multiplier"][:, None, None] > 0, resting)

    def next_multiplier(self, model: GoalModel, plan: Plan, state: Tensor) -> Tensor:
        """λ ``[envs]``, now that the agent should be at the last plan's first waypoint."""
        multiplier = plan["multiplier"]
        if self.tolerance is not None:
            missed = (model.achieved(state) - plan["waypoints"][:, 0]).norm(dim=-1) > self.tolerance
            multiplier = (multiplier * torch.where(missed, 2, 0.5)).clamp(*MULTIPLIER_RANGE)
        return multiplier.where(plan["multiplier"] > 0, self.multiplier)

    def replan(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        multiplier, (low, high) = self.next_multiplier(model, plan, state), self.bounds(model)
        # The search runs on [-1, 1], so that points and actions take steps of like size.
        centre, scale = (high + low) / 2, (high - low) / 2

        def chains_of(flat: Tensor) -> Tensor:
            return centre + scale * flat.unflatten(-1, (self.horizon, -1))

        def objective(flat: Tensor) -> Tensor:
            chains = chains_of(flat)
            cost = model.cost(chains[..., : goal.shape[1]], goal[:, None, None]).sum(-1)
            return cost + multiplier.unsqueeze(1) * self.violation(model, state, chains)

        starts = self.warm_start(model, plan, state).unsqueeze(1).repeat(1, self.candidates, 1, 1)
        starts[:, 1:] += model.radius * torch.randn_like(starts[:, 1:])
        one = low.new_ones(())
        problem = objective, ((starts - centre) / scale).flatten(2).clamp(-1, 1), -one, one, self.iterations
        found = adam_descent(*problem, self.rate) if self.optimizer == "adam" else lbfgs_descent(*problem)
        return self.as_plan(model, chains_of(cheapest(found, objective(found)))) | {"multiplier": multiplier}
