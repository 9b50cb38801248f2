"""A replay that prefers some trials to others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeta.replay.trials import Replay, random_below
from lightmeta.spec import Steps

# A trial is lucky if one of its rewards lies this many deviations above the mean.
LUCKY_DEVIATIONS = 3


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


class PrioritizedReplay(Replay):
    """Prefers recent trials and lucky ones, and their steps and tasks, as ``prioritize`` last said."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # For each live trial, oldest first: the sum of its rewards, that of their squares, and the best.
        self._rewards, self._weights = np.zeros((0, 3)), np.zeros(0)

    def _reserve(self, steps: int) -> None:
        super()._reserve(steps)
        self._bounds = torch.ones(steps, dtype=torch.float64, device=self._rows.device)

    def add(self, trials: Steps, task_ids: Tensor) -> None:
        super().add(trials, task_ids)
        reward = trials.reward.double() * trials.valid
        best = reward.where(trials.valid.bool(), -torch.inf).amax(1)
        added = torch.stack([reward.sum(1), reward.square().sum(1), best], 1).cpu().numpy()
        self._rewards = np.concatenate([self._rewards, added])[-len(self._trials) :]
        self._set_weights(np.ones(len(self._trials)))

    def prioritize(self, *, recency: float, luck_weight: float, window: int) -> None:
        """Weigh the trials that are held now.

        Args:
            recency: A trial's weight grows with this power of its place among them.
            luck_weight: Multiplies the weights that ``luck`` adds.
            window: A longer trial counts once for each run of this length that it holds.
        """
        lengths = self._trials[:, 1]
        recent = (lengths.cumsum() / lengths.sum()) ** recency
        weights = recent / recent.mean() + luck_weight * luck(lengths, *self._rewards.T)
        self._set_weights(weights * np.maximum(1, lengths / window))

    def _set_weights(self, weights: np.ndarray) -> None:
        ends = weights[self._index_order()].cumsum()
        self._bounds[: len(ends)] = torch.from_numpy(ends / ends[-1])
        self._bounds[len(ends) : len(self._weights)] = 1
        self._weights = weights

    def _draw_trials(self, count: int) -> Tensor:
        slots = torch.arange(count, device=self._bounds.device, dtype=torch.float64)
        return torch.searchsorted(self._bounds, (slots + torch.rand_like(slots)) / count)

    def sample_places(self, count: int) -> Tensor:
        trials = self._draw_trials(count)
        first, end = self._steps_before[trials], self._steps_before[trials + 1]
        return first + random_below(end - first, (count,))

    def sample_tasks(self, count: int) -> Tensor:
        return torch.searchsorted(self._first_of_task, self._draw_trials(count), right=True) - 1

    def sample_runs(self, count: int, length: int) -> tuple[Steps, Tensor]:
        """``[count, length]`` trials, or windows of longer ones, and each step's time in its episode."""
        places = self.sample_places(count).unsqueeze(1)
        trials = self._trial_of(places)
        starts, end = self._window_around(trials, places, length), self._steps_before[trials + 1]
        places = torch.minimum(starts + torch.arange(length, device=starts.device), end - 1)
        return self._read_runs(trials, starts, length), places - self._episode_around(places)[0]

    def state_dict(self) -> dict[str, Any]:
        own = {"rewards": torch.from_numpy(self._rewards), "weights": torch.from_numpy(self._weights)}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rewards = state["rewards"].cpu().numpy()
        if len(self._trials):
            self._set_weights(state["weights"].cpu().numpy())
