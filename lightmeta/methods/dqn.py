"""Double deep Q-learning (Mnih et al., 2015; van Hasselt et al., 2016)."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightmeta.agents import Agent, ReactiveAgent
from lightmeta.errors import ConfigError
from lightmeta.functional import td_target
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.nn import Critic, EpsilonGreedyPolicy, ImageEncoder, QCritic, polyak_update
from lightmeta.nn.critics.penalties import Penalties, PenaltySetting
from lightmeta.nn.inputs.images import Perception
from lightmeta.settings import budget, checks
from lightmeta.spec import Spec, Steps, Transitions


class DQN(OffPolicyMethod):
    """Regresses Q(s, a) on a target from its own trailing copy Q̄, and acts ε-greedily.

    The settings that are not listed are as in ``ActorCriticMethod``.

    Args:
        critic: By default one Q-function with the Huber loss.
        batch_size: The steps in one update, summed over the devices.
        final_epsilon: Where ε ends, having started at 1.
        epsilon_decay_steps: The environment steps over which ε falls.
    """

    shares_features = True
    follows_budget: ClassVar = {"epsilon_decay_steps": budget.schedule}

    takes_demonstrations = True

    def __init__(
        self,
        spec: Spec,
        *,
        critic: Critic | None = None,
        batch_size: int = 128,
        final_epsilon: float = 0.05,
        epsilon_decay_steps: int = 10_000,
        image_encoder: ImageEncoder | None = None,
        hidden_sizes: Sequence[int] = (64, 64),
        target_rate: float = 0.005,
        reward_scale: float = 1.0,
        critic_penalty: PenaltySetting = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        if not spec.discrete:
            raise ConfigError(
                "DQN needs Discrete actions, but this env has Box actions or several choices. Use SAC or PPO."
            )
        checks.instance_of(Critic, critic=critic)
        checks.positive(batch_size=batch_size, epsilon_decay_steps=epsilon_decay_steps)
        checks.positive(hidden_sizes=hidden_sizes, target_rate=target_rate, reward_scale=reward_scale)
        checks.fraction(target_rate=target_rate)
        self.batch_size, self.target_rate, self.reward_scale = batch_size, target_rate, reward_scale
        self.perception = Perception(spec, image_encoder)
        sizes = self.perception.size, spec, hidden_sizes
        self.critic = (critic or self._chosen("critic", QCritic(members=1, error="huber"))).built(*sizes)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        policy = EpsilonGreedyPolicy(final_epsilon=final_epsilon, decay_steps=epsilon_decay_steps)
        self.policy = policy.built(*sizes, self.critic)
        self.penalties = Penalties(critic_penalty, spec, self.critic, self.policy)

    def agent(self) -> Agent:
        return ReactiveAgent(self.policy, self.normalizer, self.perception)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        self.policy.schedule(self.env_steps)

    def update(self) -> Metrics:
        steps = self.replay.sample_steps(self.per_device(self.batch_size))
        metrics = self.learn(self.perception.transitions(steps, self.normalizer))
        return metrics | {"epsilon": self.policy.epsilon}

    def learn(self, batch: Transitions, **other_losses: Tensor) -> dict[str, Tensor]:
        """One step on the sum of the critic's loss and any others, then move Q̄."""
        losses = {"critic_loss": self.critic_loss(batch)} | other_losses
        losses |= self.penalties.losses(self.critic, self.policy, batch)
        self.minimize(losses)
        polyak_update(self.target_critic, self.critic, self.target_rate)
        return losses

    @torch.no_grad()
    def critic_target(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """y = r + γ(1 - d)·Q̄(s′, argmax_a Q(s′, a)), as values and their weights ``[..., n]``."""
        best = self.policy.act(batch.next_features, deterministic=True, mask=batch.next_mask).unsqueeze(-1)
        next_value, mass = self.target_critic.atoms(batch.next_features, None)
        reward = self.reward_scale * self.normalizer.reward(batch.reward).unsqueeze(-1)
        target = td_target(reward, batch.terminated.unsqueeze(-1), next_value.flatten(-2), self.discount)
        return self.penalties.lowered(target, self.target_critic, batch), (mass * best).flatten(-2)

    def critic_loss(self, batch: Transitions) -> Tensor:
        """The mean error of Q(s, a) against y: Huber's, with the default critic."""
        return self.critic.loss(batch.features, batch.action, *self.critic_target(batch))
