"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any

from torch import Tensor

from lightmeta.agents import Agent, ReactiveAgent
from lightmeta.methods.on_policy import OnPolicyMethod
from lightmeta.spec import Spec, Steps


class PPO(OnPolicyMethod):
    """Improves a policy without memory on its latest episodes. The losses are ``OnPolicyMethod``'s."""

    def __init__(self, spec: Spec, **kwargs: Any) -> None:
        super().__init__(spec, extra_features=0, **kwargs)

    def agent(self) -> Agent:
        return ReactiveAgent(self.actor, self.normalizer, self.perception)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        transitions = self.normalizer.transitions(trials)
        self.keep(self.assess(transitions, trials.valid, restarts=trials.episode_start))
