"""Double deep Q-learning (Mnih et al., 2015; van Hasselt et al., 2016)."""

from typing import Any

from lightmeta import checks
from lightmeta.agents import Agent, ReactiveAgent
from lightmeta.errors import ConfigError
from lightmeta.methods.actor_critic import ActorCriticMethod
from lightmeta.methods.base import Metrics
from lightmeta.nn import Critic, EpsilonGreedyPolicy, QCritic
from lightmeta.spec import Spec


class DQN(ActorCriticMethod):
    """Regresses Q(s, a) on r + γ(1 - d)·Q̄(s′, argmax Q(s′, ·)), and acts ε-greedily.

    That is ``ActorCriticMethod``'s critic loss, for a greedy policy with no entropy.

    Args:
        critic: By default one Q-function with the Huber loss.
        batch_size: The steps in one update, summed over the devices.
        final_epsilon: Where ε ends, having started at 1.
        epsilon_decay_steps: The environment steps over which ε falls.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        critic: Critic | None = None,
        batch_size: int = 128,
        final_epsilon: float = 0.05,
        epsilon_decay_steps: int = 10_000,
        **kwargs: Any,
    ) -> None:
        if isinstance(spec, Spec) and not spec.discrete:
            raise ConfigError(
                "DQN needs Discrete actions, but this env has Box actions or several choices. Use SAC or PPO."
            )
        checks.positive(batch_size=batch_size, epsilon_decay_steps=epsilon_decay_steps)
        super().__init__(
            spec,
            extra_features=0,
            critic=critic or QCritic(members=1, error="huber"),
            policy=EpsilonGreedyPolicy(final_epsilon=final_epsilon, decay_steps=epsilon_decay_steps),
            policy_learning_rate=None,
            temperature=1.0,
            tune_temperature=False,
            target_entropy=None,
            **kwargs,
        )
        self.batch_size = batch_size

    def agent(self) -> Agent:
        return ReactiveAgent(self.policy, self.normalizer, self.perception)

    def update(self) -> Metrics:
        steps = self.replay.sample_steps(self.per_device(self.batch_size))
        return self.learn(self.perception.transitions(steps, self.normalizer)) | {
            "epsilon": self.policy.get_buffer("epsilon")
        }
