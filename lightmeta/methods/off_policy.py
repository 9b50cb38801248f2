"""The base of methods that learn from replay."""

import math
from typing import Any

from torch import Tensor

from lightmeta.agents import Agent
from lightmeta.agents.base import RandomAgent
from lightmeta.agents.straying import StrayingAgent
from lightmeta.methods.base import Method
from lightmeta.replay import Replay
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps


class OffPolicyMethod(Method):
    """Stores every trial in ``self.replay``, and calls ``update`` at a fixed ratio to environment steps.

    Args:
        replay_capacity: How many of the latest steps are kept, summed over the devices.
        warmup_steps: The steps that come before the first update. Unless the run ``starts_trained``, their
            actions are random.
        warmup_stickiness: The chance that one of those repeats the last. Near 1, the warm-up travels far
            enough to find a sparse reward.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
    """

    replay: Replay

    def __init__(
        self,
        spec: Spec,
        *,
        replay_capacity: int = 1_000_000,
        warmup_steps: int = 1000,
        warmup_stickiness: float = 0.0,
        updates_per_step: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.positive(replay_capacity=replay_capacity, updates_per_step=updates_per_step)
        checks.non_negative(warmup_steps=warmup_steps)
        checks.fraction(warmup_stickiness=warmup_stickiness)
        self.replay_capacity, self.warmup_stickiness = replay_capacity, warmup_stickiness
        self.warmup_steps, self.updates_per_step = warmup_steps, updates_per_step

    def collecting_agent(self) -> Agent:
        if self.env_steps < self.warmup_steps and not self.starts_trained:
            return RandomAgent(self.spec, stickiness=self.warmup_stickiness)
        return self.exploring_agent()

    def exploring_agent(self) -> Agent:
        """What gathers training trials after the warm-up."""
        return self.agent()

    def create_stores(self) -> None:
        self.replay = self.new_replay(self.replay_capacity)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        self.replay.add(trials, task_ids)

    def plan_updates(self, new_steps: int, new_trials: int) -> dict[str, int]:
        return {"update": self.updates_due(new_steps, self.updates_per_step, after=self.warmup_steps)}

    def updates_due(self, new_steps: int, per_step: float, *, after: int = 0) -> int:
        """The updates that ``new_steps`` earn at ``per_step``. A run's first ``after`` steps earn none."""

        def earned(env_steps: int) -> int:
            return math.floor(per_step * max(0, env_steps - after) + 1e-6)

        return earned(self.env_steps) - earned(self.env_steps - new_steps)


class SearchingMethod(OffPolicyMethod):
    """Adds ways to come upon a rare reward, and to learn from it while it is rare. All are off by default.

    Args:
        stray_chance: The greatest chance, in each step of a training trial, of turning to a random action.
        stray_stickiness: The chance of holding that action for one more step.
        recency: A trial's chance of being replayed grows with this power of its place in the replay.
        luck_weight: How often the trials with a rare, high reward are replayed at first, beside all others.
        entropy_decay_steps: The environment steps over which ``luck_weight`` fades to 0, and α falls to any
            ``final_temperature``.

    Attributes:
        window_steps: The most steps of one trial that an update reads together.
    """

    window_steps = 1

    def __init__(
        self,
        spec: Spec,
        *,
        stray_chance: float = 0.0,
        stray_stickiness: float = 0.85,
        recency: float = 0.0,
        luck_weight: float = 0.0,
        entropy_decay_steps: int = 1_000_000,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        checks.fraction(stray_chance=stray_chance, stray_stickiness=stray_stickiness)
        checks.non_negative(recency=recency, luck_weight=luck_weight)
        checks.positive(entropy_decay_steps=entropy_decay_steps)
        self.stray_chance, self.stray_stickiness = stray_chance, stray_stickiness
        self.recency, self.luck_weight, self.entropy_decay_steps = recency, luck_weight, entropy_decay_steps

    @property
    def settled_share(self) -> float:
        """How much of ``entropy_decay_steps`` has passed, from 0 to 1."""
        return min(1, self.env_steps / self.entropy_decay_steps)

    def collecting_agent(self) -> Agent:
        agent = super().collecting_agent()
        if not self.stray_chance or isinstance(agent, RandomAgent):
            return agent
        # One in four of the most careful trials strays.
        least = min(self.stray_chance, 0.25 / max(1, self.replay.trial_steps))
        return StrayingAgent(agent, self.spec, least, self.stray_chance, self.stray_stickiness)

    def create_stores(self) -> None:
        kind = PrioritizedReplay if self.recency or self.luck_weight else Replay
        self.replay = self.new_replay(self.replay_capacity, kind)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        super().take_in(trials, task_ids)
        if isinstance(self.replay, PrioritizedReplay):
            # Replaying luck overrates a gamble, so it stops before the run does.
            luck_weight = self.luck_weight * (1 - self.settled_share)
            self.replay.prioritize(recency=self.recency, luck_weight=luck_weight, window=self.window_steps)


class WatchingMethod(OffPolicyMethod):
    """A model that does not act. It learns from random actions, which stay as sticky as in the warm-up."""

    acts = False

    def __init__(self, spec: Spec, **kwargs: Any) -> None:
        super().__init__(spec, discount=1.0, normalize_returns=False, **kwargs)

    def agent(self) -> Agent:
        return RandomAgent(self.spec, stickiness=self.warmup_stickiness)
