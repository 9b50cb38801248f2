"""A replay that prefers some trials to others."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeta.errors import ConfigError
from lightmeta.replay.sampling import HeldTrials, Sampling
from lightmeta.replay.trials import Replay, random_below
from lightmeta.spec import Steps


class PrioritizedReplay(Replay):
    """Draws trials, and their steps and tasks, by the weights that ``prioritize`` last gave them."""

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

    def drop_latest(self, count: int) -> None:
        super().drop_latest(count)
        self._rewards = self._rewards[:-count]

    def prioritize(self, sampling: Sampling, env_steps: int, window: int) -> None:
        """Weigh the trials that are held now. One that is longer than ``window`` counts once for each."""
        lengths = self._trials[:, 1]
        weights = np.asarray(sampling.weights(HeldTrials(lengths, *self._rewards.T), env_steps))
        if weights.shape != lengths.shape or not (0 < weights.sum() < np.inf and weights.min() >= 0):
            raise ConfigError("sampling must give each trial a finite weight of 0 or more, and not all 0.")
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

    def sample_readings(self, count: int, discount: Tensor, longest: Tensor) -> tuple[Tensor, ...]:
        """The observation without pixels, its change, the reward and the ending of ``[count]`` steps."""
        ends = (self._weights * self._trials[:, 1])[self._index_order()].cumsum()
        slots = torch.arange(count, device=self._bounds.device, dtype=torch.float64)
        bounds = torch.from_numpy(ends / ends[-1]).to(slots.device)
        trials = torch.searchsorted(bounds, (slots + torch.rand_like(slots)) / count)
        first, end = self._steps_before[trials], self._steps_before[trials + 1]
        places = first + random_below(end - first, (count,))
        steps = self._columns(places + self._row_offset[trials])
        idle = (longest - (places + 1 - self._episode_around(places)[0])).clamp(min=0)
        ending = steps["terminated"] * torch.where(places == end - 1, 1, 1 - discount**idle)
        return steps["observation"], steps["next_observation"] - steps["observation"], steps["reward"], ending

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
