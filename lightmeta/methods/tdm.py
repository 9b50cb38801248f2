"""Temporal difference models (Pong et al., 2018)."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightmeta.agents import Agent
from lightmeta.agents.goals import GoalAgent, LearnedModel
from lightmeta.errors import ConfigError
from lightmeta.functional.clusters import spread_out
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.nn import DistanceCritic, GoalCritic, TanhGaussianPolicy, frozen, polyak_update
from lightmeta.nn.inputs.goal_space import GoalSpace
from lightmeta.planners import ActionPlanner, GoalPlanner, Planner
from lightmeta.planners.direct import ActionSearch, Countdown
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps

# Landmarks are the most spread out among this many times as many states.
CANDIDATES_PER_LANDMARK = 4
# A goal radius outside these shares of the landmarks' extent was probably meant for other units.
PLAUSIBLE_RADIUS = (0.005, 1.0)


class GoalBatch(NamedTuple):
    """Relabelled steps: raw states, goals and actions ``[batch, size]``, and the rest ``[batch]``."""

    state: Tensor
    action: Tensor
    next_state: Tensor
    terminated: Tensor
    goal: Tensor
    steps_left: Tensor


class TDM(OffPolicyMethod):
    """Learns how near to any goal g it can be after τ more steps, from hindsight and without rewards.

    Args:
        critic: By default a ``DistanceCritic``.
        planner: What acts in evaluation and deployment. Training trials always follow the actor.
        max_steps_left: The largest τ.
        goal_radius: ε, how near to a goal counts as reaching it, in the env's units.
        future_share: The share of goals that are later states of the episode.
        future_steps: How much later those can be; by default up to the episode's end.
        nearby_share: The share of goals that lie where another episode's later state lay from its step.
            Some are behind obstacles, which hindsight never shows. The remaining goals are the env's.
        octaves: Networks also read sines and cosines of the achieved goal, at this many frequencies. That
            lets them learn sharp edges, such as a thin wall.
        cost_weights: How much each axis of the goal counts for a planner; 0 makes it irrelevant.
        landmarks: How many states from replay are kept with the weights, for planners.
        batch_size: The steps in one update, summed over the devices.
        hidden_sizes: The layer widths of the actor and the critic.
        target_rate: How far each update moves the target networks.
        temperature: α, the fixed weight of an entropy bonus that keeps the actor from saturating.
        exploration_noise: The spread of what is added to actions in training trials.
        normalize_observations: Standardise states and goals, by running statistics.
    """

    visited: Tensor
    cost_weights: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        critic: GoalCritic | None = None,
        planner: Planner | None = None,
        max_steps_left: int = 10,
        goal_radius: float = 0.1,
        future_share: float = 0.8,
        future_steps: int | None = None,
        nearby_share: float = 0.0,
        octaves: int = 0,
        cost_weights: Sequence[float] | None = None,
        landmarks: int = 256,
        batch_size: int = 256,
        hidden_sizes: Sequence[int] = (64, 64),
        target_rate: float = 0.02,
        temperature: float = 0.002,
        exploration_noise: float = 0.5,
        normalize_observations: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, discount=1.0, normalize_observations=False, normalize_returns=False, **kwargs)
        spec.require_goals("TDM")
        if spec.image_fields or not spec.continuous:
            raise ConfigError("env must have continuous actions and no images for TDM. SkewFit takes both.")
        checks.instance_of(GoalCritic, critic=critic)
        checks.positive(goal_radius=goal_radius, landmarks=landmarks, batch_size=batch_size)
        checks.positive(hidden_sizes=hidden_sizes, target_rate=target_rate, future_steps=future_steps)
        checks.non_negative(max_steps_left=max_steps_left, octaves=octaves, cost_weights=cost_weights)
        checks.non_negative(temperature=temperature, exploration_noise=exploration_noise)
        checks.fraction(future_share=future_share, nearby_share=nearby_share, target_rate=target_rate)
        if (total := future_share + nearby_share) > 1:
            raise ConfigError(f"nearby_share and future_share must sum to at most 1, not {total}.")
        self.future_steps, self.nearby_share = future_steps, nearby_share
        self.goal_radius, self.future_share, self.batch_size = goal_radius, future_share, batch_size
        self.target_rate, self.temperature = target_rate, temperature
        self.exploration_noise, self.normalize_observations = exploration_noise, normalize_observations

        self.space = space = GoalSpace(spec, max_steps_left, octaves)
        weights = torch.ones(space.size) if cost_weights is None else torch.tensor(cost_weights).float()
        if len(weights) != space.size:
            raise ConfigError(f"cost_weights has {len(weights)} number(s), but a goal has {space.size}.")
        if not weights.any():
            raise ConfigError("cost_weights are all 0, so that every plan would be as good.")
        self.register_buffer("cost_weights", weights, persistent=False)
        self.register_buffer("visited", torch.zeros(landmarks, space.state_size))
        inputs = space.feature_size + spec.action_size
        self.critic = (critic or self._chosen("critic", DistanceCritic())).built(
            inputs, hidden_sizes, space.size
        )
        self.policy = TanhGaussianPolicy().built(space.feature_size, spec, hidden_sizes, None)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.target_policy = copy.deepcopy(self.policy).requires_grad_(False)
        self.planner = None if planner is None else self._fitting(planner).built(self.goal_model())

    def _fitting(self, planner: Planner) -> GoalPlanner:
        name, longest = type(planner).__name__, self.space.max_steps_left + 1
        planner = ActionSearch(planner) if isinstance(planner, ActionPlanner) else planner
        if not isinstance(planner, GoalPlanner):
            raise ConfigError(f"planner must be an ActionPlanner or a GoalPlanner, but is a {name}.")
        if planner.needs_prediction and not isinstance(self.critic, DistanceCritic):
            raise ConfigError(
                f"planner is a {name}, which reads where the agent will be, as only a DistanceCritic tells. "
                "Use Subgoals, GraphSearch, or a search over actions with a horizon of 1."
            )
        if (planner.stride or 0) > longest:
            raise ConfigError(f"stride is {planner.stride}, but max_steps_left allows only {longest}.")
        return planner

    def cost(self, point: Tensor, goal: Tensor) -> Tensor:
        """What planners minimise at each ``point [..., goal_size]``. Override it for a task of your own."""
        return (self.cost_weights * (point - goal).square()).sum(-1)

    def goal_model(self) -> LearnedModel:
        """The critic and the actor as planners see them, sharing this module's weights."""
        known = {"visited": self.visited, "radius": self.goal_radius, "cost_weights": self.cost_weights}
        return LearnedModel(self.space, self.policy, self.critic, self.cost, **known)

    def _check_radius(self) -> None:
        low, high = self.space.achieved(self.visited).aminmax(dim=0)
        extent, (least, most) = (high - low).max().item(), PLAUSIBLE_RADIUS
        if extent and not least <= self.goal_radius / extent <= most:
            size = "larger than" if self.goal_radius > extent else "tiny beside"
            warnings.warn(
                f"goal_radius is {self.goal_radius}, which is {size} the range of the achieved goals. "
                "Set it to the distance that counts as success, in the env's units.",
                stacklevel=2,
            )

    def agent(self) -> Agent:
        if self.planner or not isinstance(self.critic, DistanceCritic):
            self._check_radius()
        return GoalAgent(self.goal_model(), self.planner or Countdown(), self.exploration_noise)

    def exploring_agent(self) -> Agent:
        return GoalAgent(self.goal_model(), Countdown(), self.exploration_noise)

    def update_statistics(self, trials: Steps) -> None:
        self.space.update(trials, self.sum_over_devices, scales=self.normalize_observations)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        drawn = self.replay.sample_steps(CANDIDATES_PER_LANDMARK * self.per_device(len(self.visited)))
        states = self.gather_over_devices(self.space.state(drawn.next_observation))
        self.visited.copy_(states[spread_out(self.space.achieved(states), len(self.visited))])
        if self.planner:
            self.planner.refresh(self.goal_model())

    def sample_batch(self) -> GoalBatch:
        """Steps from replay, each with a new τ and most with a new goal."""
        space, count = self.space, self.per_device(self.batch_size)
        steps, later = self.replay.sample_hindsight(count, within=self.future_steps)
        before, after = space.state(steps.observation), space.state(steps.next_observation)
        here, future = space.achieved(before), space.achieved(space.state(later.next_observation))
        nearby, kind = here + (future - here).roll(1, 0), torch.rand_like(here[:, :1])
        goal = nearby.where(kind < self.future_share + self.nearby_share, space.goal(steps.observation))
        goal = future.where(kind < self.future_share, goal)
        steps_left = torch.randint_like(steps.reward, space.max_steps_left + 1)
        return GoalBatch(before, steps.action, after, steps.terminated, goal, steps_left)

    @torch.no_grad()
    def critic_target(self, batch: GoalBatch) -> Tensor:
        """y = -|φ(s′) - g| if τ = 0 or d, and otherwise Q̄(s′, π̄(s′, g, τ - 1), g, τ - 1); likewise for β."""
        features = self.space.features(batch.next_state, batch.goal, batch.steps_left - 1)
        inputs = torch.cat([features, self.target_policy.act(features, deterministic=True)], -1)
        to_goal = self.space.offset(batch.next_state, batch.goal)
        over = ((batch.steps_left == 0) | (batch.terminated > 0)).unsqueeze(-1)
        arrived = self.critic.on_arrival(to_goal, self.goal_radius / self.space.unit)
        return torch.where(over, arrived, self.target_critic.outlook(inputs, to_goal))

    def critic_loss(self, batch: GoalBatch, features: Tensor) -> Tensor:
        inputs, to_goal = torch.cat([features, batch.action], -1), self.space.offset(batch.state, batch.goal)
        return self.critic.loss(inputs, to_goal, self.critic_target(batch))

    def actor_loss(self, batch: GoalBatch, features: Tensor) -> Tensor:
        """mean [α log π(ã) - Σ_i Q_i(s, ã, g, τ)], or with log β in place of the sum."""
        choices = self.policy(features)
        with frozen(self.critic):
            inputs = torch.cat([features, choices.actions.squeeze(-2)], -1)
            value = self.critic.value(inputs, self.space.offset(batch.state, batch.goal))
        return (self.temperature * choices.log_prob.squeeze(-1) - value).mean()

    def update(self) -> Metrics:
        batch = self.sample_batch()
        features = self.space.features(batch.state, batch.goal, batch.steps_left)
        losses = {"critic_loss": self.critic_loss(batch, features)}
        losses["actor_loss"] = self.actor_loss(batch, features)
        if self.planner:
            with frozen(self.critic), frozen(self.policy):
                losses |= self.planner.losses(self.goal_model(), batch.state, batch.goal)
        self.minimize(losses)
        polyak_update(self.target_critic, self.critic, self.target_rate)
        polyak_update(self.target_policy, self.policy, self.target_rate)
        return losses
