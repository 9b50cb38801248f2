"""The agent of model-predictive control."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightmeta.agents.base import MASK, Agent, State
from lightmeta.planners import ActionPlanner
from lightmeta.planners.actions import choices_of
from lightmeta.spec import Spec


class PredictiveAgent(Agent):
    """Plans anew at every step, from the rest of its last plan.

    Args:
        score: Gives ``[envs, candidates]`` for an observation and actions ``[envs, candidates, horizon, n]``.
    """

    def __init__(self, spec: Spec, planner: ActionPlanner, score: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.spec, self.planner, self.score = spec, planner, score

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return {"plan": torch.zeros(batch_size, self.planner.horizon, self.spec.action_size, device=device)}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return {"plan": torch.zeros_like(state["plan"])}

    def see(self, state: State, observation: Tensor) -> State:
        model = partial(self.score, observation)
        return {"plan": self.planner.replan(model, state["plan"], self.spec, state.get(MASK))}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        return self.planner.first_action(
            state["plan"], discrete=choices_of(self.spec), deterministic=deterministic
        )
