"""The agent of a temporal difference model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightmeta.agents.base import Agent, State
from lightmeta.nn import DistanceCritic, GoalCritic, Policy
from lightmeta.nn.inputs.goal_space import GoalSpace
from lightmeta.planners import GoalModel, GoalPlanner

Cost = Callable[[Tensor, Tensor], Tensor]


class LearnedModel(GoalModel):
    """A critic and its actor, in the env's own units.

    Args:
        cost: Takes the place of ``GoalModel.cost``.
    """

    def __init__(
        self, space: GoalSpace, actor: Policy, critic: GoalCritic, cost: Cost, **kwargs: Any
    ) -> None:
        self.goal_size = space.size
        super().__init__(action_size=space.spec.action_size, max_steps_left=space.max_steps_left, **kwargs)
        self.space, self.actor, self.critic, self._cost = space, actor, critic, cost

    def _features(self, state: Tensor, goal: Tensor, steps_left: Tensor | int, *shape: int) -> Tensor:
        leading = torch.broadcast_tensors(state[..., 0], goal[..., 0], state.new_zeros(shape))[0].shape
        steps_left = state.new_zeros(leading) + steps_left
        return self.space.features(state.expand(*leading, -1), goal.expand(*leading, -1), steps_left)

    def _question(self, state: Tensor, action: Tensor, goal: Tensor, tau: Tensor | int) -> tuple[Tensor, ...]:
        features = self._features(state, goal, tau, *action.shape[:-1])
        return torch.cat([features, action], -1), self.space.offset(state, goal)

    def policy(self, state: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        return self.actor.act(self._features(state, goal, steps_left), deterministic=True)

    def predict(self, state: Tensor, action: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        assert isinstance(self.critic, DistanceCritic)
        miss = self.critic.miss(*self._question(state, action, goal, steps_left))
        return goal - self.space.unit * miss.mean(0)

    def value(self, state: Tensor, action: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        return self.critic.value(*self._question(state, action, goal, steps_left))

    def log_reach(self, state: Tensor, goal: Tensor, steps_left: Tensor | int) -> Tensor:
        features = self._features(state, goal, steps_left)
        inputs = torch.cat([features, self.actor.act(features, deterministic=True)], -1)
        return self.critic.log_reach(inputs, self.space.offset(state, goal), self.radius / self.space.unit)

    def achieved(self, state: Tensor) -> Tensor:
        return state[..., : self.goal_size]

    def moved_to(self, state: Tensor, point: Tensor) -> Tensor:
        return self.space.moved_to(state, point)

    def cost(self, point: Tensor, goal: Tensor) -> Tensor:
        return self._cost(point, goal)


class GoalAgent(Agent):
    """Does what its planner says. Its memory is the plan.

    Args:
        noise: The spread of what is added to an exploring agent's actions.
    """

    def __init__(self, model: LearnedModel, planner: GoalPlanner, noise: float) -> None:
        super().__init__()
        self.model, self.planner, self.noise = model, planner, noise
        with torch.no_grad():
            self.survey = planner.survey(model)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return self.planner.blank(self.model, batch_size)

    def start_episode(self, state: State, noise: Tensor) -> State:
        return {name: torch.zeros_like(value) for name, value in state.items()}

    def see(self, state: State, observation: Tensor) -> State:
        if not torch.is_inference_mode_enabled():
            here, goal = self.model.space.state(observation), self.model.space.goal(observation)
            return self.planner(self.model, self.survey, state, here, goal)
        # A planner may need gradients, which cannot pass by a tensor that was made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            return self.see({name: value.clone() for name, value in state.items()}, observation.clone())

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        if deterministic:
            return state["action"].clone()
        return (state["action"] + self.noise * torch.randn_like(state["action"])).clamp(-1, 1)

    def belief(self, state: State) -> dict[str, Tensor]:
        return {name: state[name] for name in ("waypoints",) if name in state}
