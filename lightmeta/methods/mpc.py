"""Model-predictive control with a learned one-step model (Nagabandi et al., 2018)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightmeta.agents import Agent
from lightmeta.agents.base import MASK, State
from lightmeta.errors import ConfigError
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.nn.models.dynamics import Dynamics
from lightmeta.planners import CEM, ActionPlanner
from lightmeta.planners.actions import choices_of
from lightmeta.settings import checks
from lightmeta.spec import Spec


class MPC(OffPolicyMethod):
    """Learns s′ = s + Δ(s, a) and the reward, and acts by planning through them. It has no policy.

    Args:
        planner: By default ``CEM``.
        hidden_sizes: The model's layer widths.
        batch_size: The steps in one update, summed over the devices.
        discount: Weighs a plan's later steps.
        normalize_observations: Standardise what the model reads and predicts, by running statistics.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        planner: ActionPlanner | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        batch_size: int = 256,
        discount: float = 1.0,
        normalize_observations: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            spec,
            discount=discount,
            normalize_observations=normalize_observations,
            normalize_returns=False,
            **kwargs,
        )
        if spec.image_fields:
            raise ConfigError("env must have no images for MPC. RSSM plans from images.")
        checks.instance_of(ActionPlanner, planner=planner)
        checks.positive(hidden_sizes=hidden_sizes, batch_size=batch_size)
        self.planner = planner or self._chosen("planner", CEM())
        self.planner.require_fit(spec)
        self.dynamics, self.batch_size = Dynamics(spec, hidden_sizes), batch_size

    def agent(self) -> Agent:
        return PredictiveAgent(self.spec, self.planner, self.score)

    def planning_reward(self, arrival: Tensor, predicted: Tensor) -> Tensor:
        """Minus the distance of ``arrival`` from a shown goal, or else the ``predicted`` reward."""
        if not self.spec.has_goals:
            return predicted
        achieved = arrival[..., self.spec.columns("achieved_goal")]
        return -(achieved - arrival[..., self.spec.columns("desired_goal")]).norm(dim=-1)

    def score(self, observation: Tensor, actions: Tensor) -> Tensor:
        """The sum over time ``[envs, candidates]``, for ``actions [envs, candidates, horizon, n]``."""
        # A copy, because gradients cannot pass by a tensor that was made in inference mode.
        observation = observation.unsqueeze(1).repeat(1, actions.shape[1], 1)
        total, weight = torch.zeros_like(observation[..., 0]), torch.ones_like(observation[..., 0])
        for action in actions.unbind(2):
            observation, reward, goes_on = self.dynamics(observation, action, self.normalizer)
            total = total + weight * self.planning_reward(observation, reward)
            weight = weight * self.discount * goes_on
        return total

    def update(self) -> Metrics:
        steps = self.replay.sample_steps(self.per_device(self.batch_size))
        losses = self.dynamics.losses(steps, self.normalizer)
        self.minimize(losses)
        return losses


class PredictiveAgent(Agent):
    """Plans anew at every step, from the rest of its last plan.

    Args:
        score: Gives ``[envs, candidates]`` for an observation and actions ``[envs, candidates, horizon, n]``.
    """

    def __init__(self, spec: Spec, planner: ActionPlanner, score: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.spec, self.planner, self.score, self.discrete = spec, planner, score, choices_of(spec)

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return {"plan": torch.zeros(batch_size, self.planner.horizon, self.spec.action_size, device=device)}

    def start_episode(self, state: State, noise: Tensor) -> State:
        return {"plan": torch.zeros_like(state["plan"])}

    def see(self, state: State, observation: Tensor) -> State:
        model = partial(self.score, observation)
        return {"plan": self.planner.replan(model, state["plan"], self.spec, state.get(MASK))}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        return self.planner.first_action(state["plan"], discrete=self.discrete, deterministic=deterministic)
