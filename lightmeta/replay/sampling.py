"""Which trials of a replay an update should see more often."""

from typing import ClassVar, NamedTuple

import numpy as np

from lightmeta.nn import Part
from lightmeta.settings import budget, checks
from lightmeta.storage.recipe import refuse_unused

# A trial is lucky if one of its rewards lies this many deviations above the mean.
LUCKY_DEVIATIONS = 3


class HeldTrials(NamedTuple):
    """The trials in a replay, oldest first: ``[trials]`` steps, and their rewards' sum, squares and best."""

    steps: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    best: np.ndarray


class Sampling(Part):
    """The base of an off-policy method's ``sampling``."""

    def build(self) -> None:
        pass

    def weights(self, trials: HeldTrials, env_steps: int) -> np.ndarray:
        """How often to draw each trial, ``[trials]``, in any scale. It is asked after each collection."""
        raise NotImplementedError


class PrioritizedSampling(Sampling):
    """Prefers recent trials, and those with a rare, high reward.

    Args:
        recency: A trial's weight grows with this power of its place in the replay.
        luck_weight: How often the trials with a rare, high reward are replayed at first, beside all others.
        luck_decay_steps: The environment steps over which that fades to 0. It overrates a gamble, so it
            should end before the run does.
    """

    follows_budget: ClassVar = {"luck_decay_steps": budget.schedule}

    def __init__(
        self, *, recency: float = 0.0, luck_weight: float = 0.0, luck_decay_steps: int = 1_000_000
    ) -> None:
        super().__init__()
        checks.non_negative(recency=recency, luck_weight=luck_weight)
        checks.positive(luck_decay_steps=luck_decay_steps)
        if not luck_weight:
            refuse_unused(self, "without a luck_weight", "luck_decay_steps")
        self.recency, self.luck_weight, self.luck_decay_steps = recency, luck_weight, luck_decay_steps

    def weights(self, trials: HeldTrials, env_steps: int) -> np.ndarray:
        recent = (trials.steps.cumsum() / trials.steps.sum()) ** self.recency
        luck_weight = self.luck_weight * (1 - min(1, env_steps / self.luck_decay_steps))
        return recent / recent.mean() + luck_weight * luck(*trials)


def luck(lengths: np.ndarray, total: np.ndarray, squares: np.ndarray, best: np.ndarray) -> np.ndarray:
    """Weights ``[trials]`` for the lucky ones, from each trial's rewards: their sum, squares and best.

    Their mean is the share of the rewards' variance that those trials hold, beyond their share of the steps.
    So it is near 1 while a reward is rare, and 0 once it is common, or if rewards are only noisy.
    """
    mean = total.sum() / lengths.sum()
    deviations = np.maximum(squares - 2 * mean * total + lengths * mean**2, 0)
    lucky = best - mean > LUCKY_DEVIATIONS * np.sqrt(deviations.sum() / lengths.sum())
    if not (lucky.any() and deviations.any()):
        return np.zeros(len(lengths))
    excess = deviations[lucky].sum() / deviations.sum() - lengths[lucky].sum() / lengths.sum()
    return lucky * max(excess, 0) / lucky.mean()
