"""Whether a task family is sound, judged from trials of random actions."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np
import torch
from tensordict import TensorDict

from lightmeta.agents.base import RandomAgent
from lightmeta.data.collection import TrialCollector
from lightmeta.data.cuts import cut_steps
from lightmeta.data.online import TaskDataModule
from lightmeta.envs.tasks import Task
from lightmeta.functional.sequences import episode_index
from lightmeta.training.evaluation import score

CPU = torch.device("cpu")
LEAST_TRIALS = 16


class Diagnosis:
    """Plays the same seeds and actions under different tasks. A crash or a NaN raises, naming the task.

    Attributes:
        envs: How many were stepped at once.
        scores: Those of a random policy, on training and test tasks.
        episode_lengths: The shortest and the longest episode that it had.
        cut_share: The share of its episodes that reached the time limit.
        steps_per_second: The speed of collecting with it.
        problems: What is wrong, one sentence each.
    """

    def __init__(self, data: TaskDataModule) -> None:
        self.data = data
        tasks = self._draw()
        self.envs = data.family.simulator_size(len(tasks))
        collector = TrialCollector(data.family, data.spec, self.envs, CPU, tasks[0])
        with closing(data.family), closing(collector) as self._collector:
            first = self._play(tasks)
            start = time.perf_counter()
            again = self._play(tasks)
            self.steps_per_second = int(again["valid"].sum()) / (time.perf_counter() - start)
            self.problems = list(self._problems(tasks, first, again))
        self.scores = score(first)
        starts = first["episode_start"][first["valid"]]
        lengths = starts.cumsum(0).bincount()[1:]
        self.episode_lengths = int(lengths.min()), int(lengths.max())
        self.cut_share = int(cut_steps(first, data.spec.episode_steps).sum()) / len(lengths)

    def _draw(self) -> list[Task]:
        """Training and test tasks in turn."""
        rng, tasks = np.random.default_rng(0), []
        for row in range(max(LEAST_TRIALS, self.data.family.simulator_size(self.data.family.parallel_envs))):
            known = self.data.tasks["test" if row % 2 else "train"]
            tasks.append(known[int(rng.integers(len(known)))] if known else self.data.sample_task(rng))
        return tasks

    def _play(self, tasks: Sequence[Task]) -> TensorDict:
        agent, ids = RandomAgent(self.data.spec), range(len(tasks))
        # Only torch's stream repeats, so an env that draws from NumPy's or Python's global one shows up.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self._collector.collect(agent, tasks, ids, seed=1, deterministic=False)

    def _problems(self, tasks: list[Task], first: TensorDict, again: TensorDict) -> Iterator[str]:
        drawn = [repr(self.data.sample_task(np.random.default_rng(seed))) for seed in [*range(20)] * 2]
        if drawn[:20] != drawn[20:]:
            yield "sample_task gives other tasks for the same rng. Draw only from the rng that it is given."
        if not _same(first, again):
            yield (
                "The same task, seed and actions gave different steps. Call super().reset(seed=seed), draw "
                "only from self.np_random, and let set_task and reset undo all that came before."
            )
        elif self.data.spec.has_tasks or self.data.family.parameters:
            yield from self._idle_tasks(tasks, first)

    def _idle_tasks(self, tasks: list[Task], first: TensorDict) -> Iterator[str]:
        others = tasks[1:] + tasks[:1]
        sparse = "If only rare states show it, random actions may have missed them."
        if repr(tasks) == repr(others):
            yield f"Every task is {tasks[0]}, so there is nothing to adapt to."
        elif _same(first, self._play(others)):
            yield (
                "All tasks behave alike: with one seed and the same actions, their steps are identical. "
                f"Check that the task reaches the simulator, and that reset keeps it. {sparse}"
            )
        elif not _same(_alone(first), _alone(self._play([tasks[0], *others[1:]]))):
            yield (
                "An env's steps depend on the tasks of the other envs. Keep the task in the instance, and "
                "not in a class attribute, a default argument or a global."
            )
        elif len(names := self._separable(tasks)) > 1:
            for name in names:
                pairs = zip(tasks, others, strict=True)
                mixed = [{**task, name: other[name]} if name in other else task for task, other in pairs]
                if repr(mixed) != repr(tasks) and _same(first, self._play(mixed)):
                    yield f"{name} has no effect: tasks that differ only in it behave alike. {sparse}"

    def _separable(self, tasks: list[Task]) -> list[str]:
        """The keys that can be changed one at a time."""
        if self.data.family.split_tasks or not all(isinstance(task, Mapping) for task in tasks):
            return []
        return list({name: None for task in tasks for name in task})


def _alone(trials: TensorDict) -> TensorDict:
    """The first trial's first episode, which does not wait for any other."""
    return trials[0][(episode_index(trials["episode_start"][0]) == 0) & trials["valid"][0]]


def _same(first: TensorDict, second: TensorDict) -> bool:
    names = ("observation", "next_observation", "reward", "dense_reward", "valid")
    return all(torch.equal(first[name], second[name]) for name in names)
