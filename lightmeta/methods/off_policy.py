"""The base of methods that learn from replay."""

import math
from typing import Any, ClassVar

from torch import Tensor

from lightmeta.agents import Agent, Exploration
from lightmeta.agents.base import RandomAgent
from lightmeta.methods.base import Method
from lightmeta.replay import Replay, Sampling
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.settings import budget, checks
from lightmeta.spec import Spec, Steps
from lightmeta.storage.recipe import refuse_unused


class OffPolicyMethod(Method):
    """Stores every trial in ``self.replay``, and calls ``update`` at a fixed ratio to environment steps.

    Args:
        replay_capacity: How many of the latest steps are kept, summed over the devices.
        warmup_steps: The steps that come before the first update. Unless the run ``starts_trained``, their
            actions are random.
        warmup_stickiness: The chance that one of those repeats the last. Near 1, the warm-up travels far
            enough to find a sparse reward.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
        exploration: What training trials do besides following the method's agent, as ``EpsilonZGreedy``.
        sampling: Which trials are replayed more often, as with ``PrioritizedSampling``; by default none.

    Attributes:
        window_steps: The most steps of one trial that an update reads together.
    """

    replay: Replay
    window_steps = 1
    follows_budget: ClassVar = {"warmup_steps": budget.warmup, "updates_per_step": budget.update_ratio}

    def __init__(
        self,
        spec: Spec,
        *,
        replay_capacity: int = 1_000_000,
        warmup_steps: int = 1000,
        warmup_stickiness: float = 0.0,
        updates_per_step: float = 1.0,
        exploration: Exploration | None = None,
        sampling: Sampling | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.positive(replay_capacity=replay_capacity, updates_per_step=updates_per_step)
        checks.non_negative(warmup_steps=warmup_steps)
        checks.fraction(warmup_stickiness=warmup_stickiness)
        self.replay_capacity, self.warmup_stickiness = replay_capacity, warmup_stickiness
        self.warmup_steps, self.updates_per_step = warmup_steps, updates_per_step
        checks.instance_of(Exploration, exploration=exploration)
        checks.instance_of(Sampling, sampling=sampling)
        self._exploration, self._sampling = (
            exploration and exploration.built(spec),
            sampling and sampling.built(),
        )

    @property
    def starts_at_random(self) -> bool:
        return not self.starts_trained

    def collecting_agent(self) -> Agent:
        if self.env_steps < self.warmup_steps and self.starts_at_random:
            return RandomAgent(self.spec, stickiness=self.warmup_stickiness)
        agent = self.exploring_agent()
        return self._exploration.around(agent, self.replay.trial_steps) if self._exploration else agent

    def exploring_agent(self) -> Agent:
        """What gathers training trials after the warm-up."""
        return self.agent()

    def create_stores(self) -> None:
        self.replay = self.new_replay(self.replay_capacity, PrioritizedReplay if self._sampling else Replay)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        self.replay.add(trials, task_ids)
        if self._sampling and isinstance(self.replay, PrioritizedReplay):
            self.replay.prioritize(self._sampling, self.env_steps, self.window_steps)

    def give_back(self, count: int) -> None:
        self.replay.drop_latest(count)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        return {"update": self.updates_due(new_steps, self.updates_per_step, after=self.warmup_steps)}

    def updates_due(self, new_steps: int, per_step: float, *, after: int = 0) -> int:
        """The updates that ``new_steps`` earn at ``per_step``. A run's first ``after`` steps earn none."""

        def earned(env_steps: int) -> int:
            return math.floor(per_step * max(0, env_steps - after) + 1e-6)

        return earned(self.env_steps) - earned(self.env_steps - new_steps)


class WatchingMethod(OffPolicyMethod):
    """A model that does not act. It learns from random actions, which stay as sticky as in the warm-up."""

    acts = False

    def __init__(self, spec: Spec, **kwargs: Any) -> None:
        super().__init__(spec, discount=1.0, normalize_returns=False, **kwargs)
        refuse_unused(self, "on a model that does not act", "exploration")

    def agent(self) -> Agent:
        return RandomAgent(self.spec, stickiness=self.warmup_stickiness)
