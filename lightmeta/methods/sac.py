"""Soft actor-critic (Haarnoja et al., 2018)."""

from typing import Any

from lightmeta import checks
from lightmeta.agents import Agent, ReactiveAgent
from lightmeta.methods.actor_critic import ActorCriticMethod
from lightmeta.methods.base import Metrics
from lightmeta.spec import Spec


class SAC(ActorCriticMethod):
    """Maximises return plus entropy on one task, from replay. The losses are ``ActorCriticMethod``'s.

    Args:
        batch_size: The steps in one update, summed over the devices.
    """

    def __init__(self, spec: Spec, *, batch_size: int = 256, **kwargs: Any) -> None:
        super().__init__(spec, extra_features=0, **kwargs)
        checks.positive(batch_size=batch_size)
        self.batch_size = batch_size

    def agent(self) -> Agent:
        return ReactiveAgent(self.policy, self.normalizer, self.perception)

    def update(self) -> Metrics:
        steps = self.replay.sample_steps(self.per_device(self.batch_size))
        return self.learn(self.perception.transitions(steps, self.normalizer))
