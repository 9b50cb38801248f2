"""The RSSM world model on its own. With a planner it is PlaNet (Hafner et al., 2019)."""

from typing import Any

from lightmeta.agents import Agent
from lightmeta.agents.base import RandomAgent
from lightmeta.agents.world_model import PlanningAgent
from lightmeta.methods.base import Metrics
from lightmeta.methods.model_based import ModelBasedMethod
from lightmeta.spec import Spec
from lightmeta.storage.recipe import refuse_unused


class RSSM(ModelBasedMethod):
    """Learns to predict observations, rewards and endings: from random actions, or from its planner's."""

    def __init__(self, spec: Spec, **kwargs: Any) -> None:
        super().__init__(spec, **kwargs)
        self.acts = self.planner is not None
        if not self.acts:
            refuse_unused(self, "on a model that does not act", "exploration")

    def agent(self) -> Agent:
        if self.planner is None:
            return RandomAgent(self.spec, stickiness=self.warmup_stickiness)
        return PlanningAgent(self.world_model, self.normalizer, self.planner, value=None)

    def update(self) -> Metrics:
        losses, _ = self.world_model.losses(self.sample_arrivals(), self.normalizer)
        self.minimize(losses)
        return losses
