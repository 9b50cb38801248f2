"""The tasks that lie between listed ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightmeta.envs.tasks import Task, between, is_numeric, is_real, task_numbers, task_parameters


class Between:
    """Draws tasks on the straight way between two of ``tasks``. It is false if there are none.

    A number is real if any task, or the env in its ``own_values``, gives it as a float. Words and whole
    numbers are choices, and stay those of the first of the two.
    """

    def __init__(self, tasks: Sequence[Task], own_values: Mapping[str, Any]) -> None:
        given = {name for task in tasks if isinstance(task, Mapping) for name in task}
        own = {name: np.asarray(own_values[name]).tolist() for name in given if is_real(own_values.get(name))}
        self.tasks = [{**own, **task} if own else task for task in tasks]
        rows = [task_parameters(task) for task in self.tasks]
        named = [pair for row in rows for pair in row.items()]
        self.reals = {name for name, value in named if is_real(value) or name in own}
        self.reals -= {name for name, value in named if not is_numeric(value)}
        reals = [repr([(name, task_numbers(row.get(name))) for name in sorted(self.reals)]) for row in rows]
        choices = [repr([each for each in row.items() if each[0] not in self.reals]) for row in rows]
        self._reals, self._choices = (np.unique(each, return_inverse=True)[1] for each in (reals, choices))

    def __bool__(self) -> bool:
        return bool(self._reals.any())

    def sample(self, rng: np.random.Generator) -> Task:
        """Between two that have the same choices, if there are such."""
        first = int(rng.integers(len(self.tasks)))
        differs = self._reals != self._reals[first]
        alike = differs & (self._choices == self._choices[first])
        second = rng.choice((alike if alike.any() else differs).nonzero()[0])
        return between(self.tasks[first], self.tasks[second], rng.uniform(), self.reals)
