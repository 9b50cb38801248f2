"""The base of methods that learn a world model."""

from typing import Any

from torch import Tensor

from lightmeta.agents import Agent
from lightmeta.agents.world_model import FilteringAgent
from lightmeta.errors import TrainingError
from lightmeta.functional import masked_mean
from lightmeta.functional.returns import discounted_sums
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import OffPolicyMethod
from lightmeta.nn import WorldModel
from lightmeta.nn.models.world_model import Arrivals
from lightmeta.planners import ActionPlanner
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps


class ModelBasedMethod(OffPolicyMethod):
    """Holds a world model, and draws the sequences that it learns from.

    Args:
        world_model: By default a ``WorldModel``.
        planner: Act by planning through the model, as with ``CEM``.
        batch_size: The sequences in one update, summed over the devices.
        window_steps: The length of a sequence on a single task. On a task family, sequences are whole
            trials, because the state must hold all that the trial has shown.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        world_model: WorldModel | None = None,
        planner: ActionPlanner | None = None,
        batch_size: int = 16,
        window_steps: int = 32,
        updates_per_step: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, updates_per_step=updates_per_step, **kwargs)
        checks.instance_of(WorldModel, world_model=world_model)
        checks.instance_of(ActionPlanner, planner=planner)
        checks.positive(batch_size=batch_size, window_steps=window_steps)
        if planner:
            planner.require_fit(spec)
        self.world_model = (world_model or self._chosen("world_model", WorldModel())).built(
            spec, self.discount
        )
        self.planner, self.batch_size, self.window_steps = planner, batch_size, window_steps

    def remembering_agent(self) -> Agent:
        return FilteringAgent(self.world_model, self.normalizer)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        returns = discounted_sums(
            self.normalizer.reward(trials.reward) * trials.valid, self.discount * trials.valid
        )
        typical = self.sum_over_devices(masked_mean(returns.abs(), trials.valid)) / self.trainer.world_size
        if typical > (reach := self.world_model.reward.bins[-1]):
            raise TrainingError(
                f"Returns are about {typical:.3g} in size, but the world model's bins end at {reach:.3g}. "
                "Set model.normalize_returns to true, or raise the world model's symlog_limit."
            )
        super().take_in(trials, task_ids)

    def sample_arrivals(self) -> Arrivals:
        count, spec = self.per_device(self.batch_size), self.spec
        if spec.has_tasks or spec.episodes_per_trial > 1 or self.replay.trial_steps <= self.window_steps:
            return Arrivals.along(self.replay.sample_trials(count), self.discount, self.replay.episode_steps)
        return Arrivals.along(self.replay.sample_windows(count, self.window_steps))

    def held_out_losses(self, trials: Steps) -> Metrics:
        if self.acts:
            return {}
        return self.world_model.losses(Arrivals.along(trials, self.discount), self.normalizer)[0]
