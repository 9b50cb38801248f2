"""Planners that need no waypoints: they choose an action, or the goal that the policy is given."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightmeta.nn import MLP
from lightmeta.planners.actions import ActionPlanner, cheapest
from lightmeta.planners.goal_model import GoalModel, GoalPlanner, Plan
from lightmeta.settings import checks


class Countdown(GoalPlanner):
    """No planning: the policy heads for the goal, while τ counts down and wraps round."""

    needs_prediction = False

    def blank(self, model: GoalModel, envs: int) -> Plan:
        return super().blank(model, envs) | {"steps_left": model.landmarks.new_zeros(envs)}

    def forward(self, model: GoalModel, survey: Plan, plan: Plan, state: Tensor, goal: Tensor) -> Plan:
        steps_left = plan["steps_left"].where(plan["steps_left"] > 0, self.steps_between(model)) - 1
        return self.choose(model, plan, state, goal, steps_left) | {"steps_left": steps_left}

    def choose(self, model: GoalModel, plan: Plan, state: Tensor, goal: Tensor, steps_left: Tensor) -> Plan:
        """The rest of the plan, given τ ``[envs]``."""
        return {"action": model.policy(state, goal, steps_left)}


class ActionSearch(Countdown):
    """Lets an ``ActionPlanner`` search over actions.

    With a horizon of 1 it maximises the critic. With more, it chains f at τ = 0 and sums the costs.
    """

    def __init__(self, planner: ActionPlanner) -> None:
        super().__init__()
        self.planner, self.needs_prediction = planner, planner.horizon > 1

    def blank(self, model: GoalModel, envs: int) -> Plan:
        actions = model.landmarks.new_zeros(envs, self.planner.horizon, model.action_size)
        return super().blank(model, envs) | {"actions": actions}

    def choose(self, model: GoalModel, plan: Plan, state: Tensor, goal: Tensor, steps_left: Tensor) -> Plan:
        def score(actions: Tensor) -> Tensor:
            here, target = state.unsqueeze(1), goal.unsqueeze(1)
            if self.planner.horizon == 1:
                return model.value(here, actions[:, :, 0], target, steps_left.unsqueeze(1))
            costs = []
            for action in actions.unbind(2):
                # One step's outcome does not depend on the goal, and f is most exact for a near one.
                point = model.predict(here, action, model.achieved(here), 0)
                here = model.moved_to(here, point)
                costs.append(model.cost(point, target))
            return -torch.stack(costs).sum(0)

        actions = self.planner(score, self.planner.shifted(plan["actions"]))
        return {"action": actions[:, 0], "actions": actions}


class GoalSampling(Countdown):
    """Gives the policy whichever sampled goal is predicted to end at the least cost.

    The samples are landmarks. Half of them keep only the axes that the cost ignores, and take the others
    from the task's goal.

    Args:
        candidates: The goals in each step.
    """

    needs_prediction = True

    def __init__(self, *, candidates: int = 64) -> None:
        super().__init__()
        checks.positive(candidates=candidates)
        self.candidates = candidates

    def choose(self, model: GoalModel, plan: Plan, state: Tensor, goal: Tensor, steps_left: Tensor) -> Plan:
        rows = torch.randint(len(model.landmarks), (len(state), self.candidates), device=state.device)
        drawn = model.landmarks[rows]
        drawn[:, ::2] = torch.where(model.cost_weights > 0, goal.unsqueeze(1), drawn[:, ::2])
        ends = model.follow(state.unsqueeze(1), drawn, steps_left.unsqueeze(1))
        best = cheapest(drawn, model.cost(ends, goal.unsqueeze(1)))
        return super().choose(model, plan, state, best, steps_left)


class GoalChooser(Countdown):
    """A network G(s, task, τ) that learns ``GoalSampling``'s choice, by gradients through f and π.

    Args:
        hidden_sizes: Its layer widths.
    """

    needs_prediction = True

    def __init__(self, *, hidden_sizes: Sequence[int] = (64, 64)) -> None:
        super().__init__()
        checks.positive(hidden_sizes=hidden_sizes)
        self.hidden_sizes = hidden_sizes

    def build(self, model: GoalModel) -> None:
        state_size, goal_size = model.visited.shape[1], model.landmarks.shape[1]
        self.network = MLP(state_size + goal_size + 1, self.hidden_sizes, goal_size, output_scale=0.01)

    def chosen_goal(self, model: GoalModel, state: Tensor, goal: Tensor, steps_left: Tensor) -> Tensor:
        """G, which stays within the landmarks' box, outside which f has seen nothing."""
        low, high = model.landmarks.aminmax(dim=0)
        time = steps_left.unsqueeze(-1) / self.steps_between(model)
        shift = self.network(torch.cat([state, goal, time], -1)).tanh()
        return goal + shift * torch.where(shift > 0, high - goal, goal - low).clamp(min=0)

    def choose(self, model: GoalModel, plan: Plan, state: Tensor, goal: Tensor, steps_left: Tensor) -> Plan:
        chosen = self.chosen_goal(model, state, goal, steps_left)
        return super().choose(model, plan, state, chosen, steps_left)

    def losses(self, model: GoalModel, state: Tensor, goal: Tensor) -> dict[str, Tensor]:
        steps_left = torch.randint_like(goal[:, 0], self.steps_between(model))
        end = model.follow(state, self.chosen_goal(model, state, goal, steps_left), steps_left)
        return {"chooser_loss": model.cost(end, goal).mean()}
