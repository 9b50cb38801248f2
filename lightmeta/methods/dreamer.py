"""Dreamer: an actor and a critic that learn inside a world model (DreamerV3; Hafner et al., 2023)."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightmeta.agents import Agent
from lightmeta.agents.world_model import ActorAgent, PlanningAgent
from lightmeta.functional.returns import lambda_returns
from lightmeta.methods.base import Metrics
from lightmeta.methods.model_based import ModelBasedMethod
from lightmeta.nn import Actor, BoundedGaussianActor, CategoricalActor, frozen, polyak_update
from lightmeta.nn.layers import normalized_mlp
from lightmeta.nn.models.world_model import Arrivals
from lightmeta.nn.policies.head import masking, require_masking
from lightmeta.settings import checks
from lightmeta.spec import Spec


class Dream(NamedTuple):
    """Imagined steps, ``[starts, horizon]``.

    Attributes:
        state: ``[..., size]``, without gradient.
        action: ``[..., action_size]``, without gradient.
        value: The critic's, of the state.
        target: The λ-return from the state.
        weight: The discounted chance that the trial lasts until the state.
        mask: ``[..., action_size]``, the choices that the model allowed; ``None`` without masks.
    """

    state: Tensor
    action: Tensor
    value: Tensor
    target: Tensor
    weight: Tensor
    mask: Tensor | None = None


class Dreamer(ModelBasedMethod):
    """Learns a world model from replay, and an actor and a critic from rollouts in that model.

    On a task family it is a meta-learner: the model reads rewards, and its state lasts for the trial.

    Args:
        actor: By default a ``BoundedGaussianActor``, or a ``CategoricalActor`` for actions of only choices.
        hidden_sizes: The layer widths of the actor and the critic.
        actor_learning_rate: The actor's own rate.
        horizon: The steps of each imagined rollout.
        imagined_starts: How many states of the batch start a rollout, summed over the devices; null for all.
        return_lambda: λ of the returns.
        discrete_entropy_weight: The weight of the entropy bonus, if actions hold only choices.
        continuous_entropy_weight: The same for all others.
        actor_gradient: ``reinforce`` is the recipe's. ``dynamics`` backpropagates the return through the
            model, which has less noise. Actions that hold a choice always use the first.
        replay_value_weight: The weight of the critic's loss on the replayed states.
    """

    return_range: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        actor: Actor | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        actor_learning_rate: float | None = None,
        horizon: int = 15,
        imagined_starts: int | None = 256,
        return_lambda: float = 0.95,
        discrete_entropy_weight: float = 3e-4,
        continuous_entropy_weight: float = 3e-4,
        actor_gradient: Literal["reinforce", "dynamics"] = "reinforce",
        replay_value_weight: float = 0.3,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.instance_of(Actor, actor=actor)
        checks.positive(hidden_sizes=hidden_sizes, actor_learning_rate=actor_learning_rate)
        checks.positive(horizon=horizon, imagined_starts=imagined_starts)
        checks.fraction(return_lambda=return_lambda)
        checks.non_negative(discrete_entropy_weight=discrete_entropy_weight)
        checks.non_negative(continuous_entropy_weight=continuous_entropy_weight)
        checks.non_negative(replay_value_weight=replay_value_weight)
        checks.one_of(["reinforce", "dynamics"], actor_gradient=actor_gradient)
        self.actor_learning_rate = actor_learning_rate
        self.horizon, self.imagined_starts = horizon, imagined_starts
        self.return_lambda, self.replay_value_weight = return_lambda, replay_value_weight
        self.entropy_weight = continuous_entropy_weight if spec.actions.numbers else discrete_entropy_weight
        self.through_dynamics = actor_gradient == "dynamics" and spec.continuous

        actor = actor or self._chosen(
            "actor", BoundedGaussianActor() if spec.actions.numbers else CategoricalActor()
        )
        require_masking(actor, spec, "actor")
        network = partial(normalized_mlp, self.world_model.size, hidden_sizes, output_scale=0.01)
        self.actor = actor.built(spec, network)
        self.critic = self.world_model.new_head(hidden_sizes)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))

    def agent(self) -> Agent:
        if self.planner is None:
            return ActorAgent(self.world_model, self.normalizer, self.actor)
        return PlanningAgent(self.world_model, self.normalizer, self.planner, value=self.critic)

    def learning_rates(self) -> dict[str, float | None]:
        return {"actor": self.actor_learning_rate}

    def update(self) -> Metrics:
        arrivals = self.sample_arrivals()
        losses, states = self.world_model.losses(arrivals, self.normalizer)
        dream = self.imagine(*self._choose_starts(states.detach(), arrivals))
        log_prob, entropy = self.actor(dream.state, dream.action, **masking(dream.mask))
        losses["actor_loss"] = self.actor_loss(dream, log_prob, entropy)
        losses["critic_loss"] = self.critic_loss(dream.state, dream.target.detach(), dream.weight)
        if self.replay_value_weight:
            losses["replay_value_loss"] = self.replay_value_loss(states, arrivals)
        self.minimize(losses)
        polyak_update(self.target_critic, self.critic, 0.02)
        return losses | {"entropy": entropy, "imagined_return": dream.target[:, 0]}

    def _choose_starts(self, states: Tensor, arrivals: Arrivals) -> tuple[Tensor, Tensor]:
        """Posterior states ``[starts, size]``, and whether anything can follow each."""
        states, alive = states.flatten(0, 1), (arrivals.valid * (arrivals.terminated < 1)).flatten()
        count = self.per_device(self.imagined_starts) if self.imagined_starts else len(states)
        rows = (alive + torch.rand_like(alive)).topk(min(count, len(states))).indices
        return states[rows], alive[rows]

    def imagine(self, start: Tensor, alive: Tensor) -> Dream:
        """Run the actor through the prior."""
        model, states, actions, masks = self.world_model, [start], [], []
        with torch.set_grad_enabled(self.through_dynamics), frozen(model), frozen(self.critic):
            for _ in range(self.horizon):
                mask = model.mask(states[-1])
                masks += [] if mask is None else [mask]
                actions.append(self.actor.act(states[-1].detach(), deterministic=False, **masking(mask)))
                states.append(model.dynamics.imagine(states[-1], actions[-1]))
            # Stacked on their own, because layers are slower on a slice.
            state, reached = torch.stack(states[:-1], 1).detach(), torch.stack(states[1:], 1)
            next_value, goes_on = self.critic(reached), model.continuation(reached)
            target = lambda_returns(model.reward(reached), next_value, goes_on, self.return_lambda)
            value = torch.cat([self.critic(start).unsqueeze(1), next_value[:, :-1].detach()], 1)
        weight = torch.cat([alive.unsqueeze(1), goes_on[:, :-1].detach()], 1).cumprod(1)
        allowed = torch.stack(masks, 1) if masks else None
        return Dream(state, torch.stack(actions, 1).detach(), value, target, weight, allowed)

    @torch.no_grad()
    def update_return_scale(self, target: Tensor) -> Tensor:
        """S = max(1, the running span between the returns' 5th and 95th percentiles)."""
        ordered = target.flatten().sort().values
        ends = torch.stack([ordered[round(share * (len(ordered) - 1))] for share in (0.05, 0.95)])
        self.return_range.lerp_(self.sum_over_devices(ends) / self.trainer.world_size, 0.01)
        return (self.return_range[1] - self.return_range[0]).clamp(min=1)

    def actor_loss(self, dream: Dream, log_prob: Tensor, entropy: Tensor) -> Tensor:
        """-mean w·[log π(a|s)·(R - v)/S + η·entropy], or with the gradient of R itself."""
        advantage = (dream.target - dream.value) / self.update_return_scale(dream.target)
        objective = advantage if self.through_dynamics else log_prob * advantage
        return -(dream.weight * (objective + self.entropy_weight * entropy)).mean()

    def critic_loss(self, state: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """mean w·[CE(v, R) + CE(v, the target critic's v)]."""
        return (weight * self.critic.loss(state, target, self.target_critic(state.detach()))).mean()

    def replay_value_loss(self, states: Tensor, arrivals: Arrivals) -> Tensor:
        """The critic's loss on real steps. Its gradient also reaches the world model."""
        with torch.no_grad():
            reward = self.normalizer.reward(arrivals.reward)
            goes_on = self.discount * (1 - arrivals.terminated)
            # A return stops at the last valid arrival, and bootstraps there.
            trace = self.return_lambda * pad(arrivals.valid[:, 2:], (0, 1))
            target = lambda_returns(reward[:, 1:], self.critic(states[:, 1:]), goes_on[:, 1:], trace)
        return self.replay_value_weight * self.critic_loss(states[:, :-1], target, arrivals.valid[:, 1:])
