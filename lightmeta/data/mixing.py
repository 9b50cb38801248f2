"""Batches of logged trials, with episodes of other tasks' agents spliced in.

If each task's log shows only its own agent, an encoder can tell the task from the behaviour. It then never
learns from rewards, and the policy never learns to explore: BOReL's "MDP ambiguity".
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from tensordict import TensorDict

from lightmeta.data.formats.logs import MASKS, Columns, Log
from lightmeta.envs.tasks import task_vectors
from lightmeta.functional.choices import opened
from lightmeta.spec import Spec

Relabel = Callable[[Columns, int], np.ndarray]
"""The rewards that some steps would have earned in the task of this index."""


class TrialSampler:
    """Draws a task, and then one of its trials: a run of consecutive episodes.

    Args:
        mixed_episodes: How many of a trial's first episodes are replaced.
        relabel: With it they come from any task's log, and get this task's rewards. Without it they come
            from the task's ``replayed`` log.
    """

    def __init__(self, logs: Sequence[Log], spec: Spec, mixed_episodes: int, relabel: Relabel | None) -> None:
        self.spec, self.mixed_episodes, self.relabel = spec, mixed_episodes, relabel
        self.task_count = len(logs)
        self.logs = [*logs, *(log.replayed for log in logs if log.replayed)]
        self.vectors = task_vectors([log.task for log in logs], spec.task_size, torch.device("cpu"))
        self.counts = np.array([len(log.episodes) for log in self.logs])
        self.offsets = self.counts.cumsum() - self.counts
        self.episodes = np.concatenate([log.episodes for log in self.logs])

    def sample(self, count: int, rng: np.random.Generator, least_steps: int = 0) -> TensorDict:
        """``[count, time]``, as a collector would give them: as long as the longest, or ``least_steps``."""
        per_trial = self.spec.episodes_per_trial
        tasks = rng.integers(self.task_count, size=(count, 1))
        place = np.arange(per_trial)
        own = self._some_trial(tasks, rng) + place
        if self.relabel:
            # The task itself is among them, or heading for a goal would show that it is the wrong one.
            donors = rng.integers(self.task_count, size=own.shape)
        else:
            donors = np.broadcast_to(tasks + self.task_count * bool(self.mixed_episodes), own.shape)
        borrowed = self._some_trial(donors, rng) + place
        # A log's last trial can be short.
        exists = own < self.counts[tasks]
        mixed = exists & (place < self.mixed_episodes) & (borrowed < self.counts[donors])
        sources = np.where(mixed, donors, tasks)
        episodes = self.episodes[self.offsets[sources] + np.where(mixed, borrowed, own) * exists]
        starts, lengths = episodes[..., 0], episodes[..., 1] * exists

        def by_step(of_episodes: np.ndarray) -> np.ndarray:
            return np.broadcast_to(of_episodes, lengths.shape).ravel().repeat(lengths.ravel())

        clock = np.arange(lengths.sum()) - by_step(lengths.cumsum().reshape(lengths.shape) - lengths)
        source, rows, ends = by_step(sources), by_step(starts) + clock, clock == by_step(lengths) - 1
        steps = self._read(source, rows, by_step(tasks))
        return self.as_trials(steps, clock == 0, ends, tasks[:, 0], lengths.sum(1), least_steps)

    def some_steps(self, count: int, rng: np.random.Generator) -> Columns:
        """Steps from any task's log, each as likely as the next."""
        owners = np.arange(self.task_count).repeat(self.counts[: self.task_count])
        starts, lengths = self.episodes[: len(owners)].T
        episodes = rng.choice(len(owners), count, p=lengths / lengths.sum())
        rows = starts[episodes] + rng.integers(lengths[episodes])
        return self._read(owners[episodes], rows, owners[episodes])

    def _some_trial(self, logs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The first episode of a random trial of each log."""
        per_trial = self.spec.episodes_per_trial
        return rng.integers(-(-self.counts[logs] // per_trial)) * per_trial

    def _read(self, source: np.ndarray, rows: np.ndarray, task: np.ndarray) -> Columns:
        """The steps at ``rows`` of the logs ``source``, each with the reward of its ``task``."""
        steps: Columns = {}
        for index in np.unique(source):
            chosen = np.flatnonzero(source == index)
            for name, column in self.logs[index].read(rows[chosen]).items():
                steps.setdefault(name, np.empty((len(rows), *column.shape[1:]), np.float32))[chosen] = column
        if self.relabel:
            for index in np.unique(task[source != task]):
                chosen = np.flatnonzero((task == index) & (source != task))
                borrowed = {name: each[chosen] for name, each in steps.items()}
                steps["reward"][chosen] = self.relabel(borrowed, index)
        return steps

    def as_trials(
        self,
        steps: Columns,
        starts: np.ndarray,
        ends: np.ndarray,
        tasks: np.ndarray,
        lengths: np.ndarray,
        least_steps: int = 0,
    ) -> TensorDict:
        """Flat ``steps``, with flags for their episodes, as trials of these ``tasks`` and ``lengths``."""
        terminated = ends & (steps["terminated"] != 0)
        steps |= {"terminated": terminated, "truncated": ends & ~terminated, "episode_start": starts}
        steps |= {"dense_reward": steps["reward"], "success": np.full(lengths.sum(), np.nan, np.float32)}
        valid = np.arange(max(least_steps, lengths.max())) < lengths[:, None]
        trials = {"valid": torch.from_numpy(valid)}
        for name, column in steps.items():
            padded = np.zeros((*valid.shape, *column.shape[1:]), column.dtype)
            padded[valid] = column
            trials[name] = torch.from_numpy(padded)
        for name in trials.keys() & MASKS:
            trials[name] = opened(trials[name], self.spec.actions.groups)
        ids = torch.from_numpy(tasks).unsqueeze(1).expand(valid.shape)
        return TensorDict(trials | {"task": self.vectors[ids], "task_id": ids}, valid.shape)


def in_view_of(model: Spec, trials: TensorDict, logged: Spec) -> TensorDict:
    """``trials`` of the spec ``logged``, for a stored ``model`` that may read those arrays otherwise."""
    if (wanted := logged.read_as(model)).observation_fields != logged.observation_fields:
        for name in ("observation", "next_observation"):
            arrays = logged.observations.split(trials[name].flatten(0, 1))
            trials[name] = wanted.observations.join(arrays).unflatten(0, trials.shape)
    return trials if model.has_action_mask else trials.exclude(*MASKS)
