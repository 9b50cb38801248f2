"""Tasks that differ in one parameter, from below its range to above it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightmeta.envs.tasks import Task
from lightmeta.settings.entries import task_entries

MOST_PARAMETERS = 8
# The values within a range, and those on either side, as shares of its width.
WITHIN, BEYOND = 5, np.array([0.25, 0.5, 1.0])
Ends = tuple[float, float]


class Sweep(NamedTuple):
    """The ``values`` to give the number ``name`` in the ``tasks``, among which it spans ``ends``."""

    name: str
    values: list[Any]
    ends: Ends
    tasks: Sequence[Task]

    def at(self, value: Any, count: int) -> list[Task]:
        """The same ``count`` tasks for every ``value``."""
        return [_with_entry(self.tasks[each % len(self.tasks)], self.name, value) for each in range(count)]


def sweeps_of(pools: Sequence[Sequence[Task]], *, is_choice: Callable[[str], bool]) -> Iterator[Sweep]:
    """One for each number that differs within one of the ``pools``; the first such counts.

    A parameter for which ``is_choice(name)`` keeps to the values that it has there.
    """
    found: set[str] = set()
    for pool in pools:
        rows = [task_entries(task) for task in pool]
        for name in [name for name in rows[0] if name not in found]:
            known: list[Any] = [row.get(name) for row in rows]
            if all(type(each) in (int, float) for each in known) and len({*known}) > 1:
                if len(found) == MOST_PARAMETERS:
                    return
                found.add(name)
                values, ends = _among(known) if is_choice(name) else _around(known)
                yield Sweep(name, values, ends, pool)


def _among(known: list[Any]) -> tuple[list[Any], Ends]:
    distinct = sorted({*known})
    places = np.linspace(0, len(distinct) - 1, WITHIN + 2 * len(BEYOND)).round().astype(int)
    return [distinct[place] for place in np.unique(places)], (distinct[0], distinct[-1])


def _around(known: list[Any]) -> tuple[list[Any], Ends]:
    """A number that has one sign keeps it: a mass comes down to half of its least, and not to 0."""
    # The ends of a sample lie just within those that the user wrote.
    digits = 2 - math.floor(math.log10(3 * (max(known) - min(known))))
    low, high = round(min(known), max(digits, 0)), round(max(known), max(digits, 0))
    below = low - BEYOND * min(high - low, low / 2 if low >= 0 else np.inf)
    above = high + BEYOND * min(high - low, -high / 2 if high <= 0 else np.inf)
    values = np.concatenate([below, np.linspace(low, high, WITHIN), above])
    if all(isinstance(each, int) for each in known):
        return np.unique(values.round()).astype(int).tolist(), (low, high)
    return np.unique(values.round(digits + 2)).tolist(), (low, high)


def _with_entry(task: Task, entry: str, value: Any, name: str = "") -> Task:
    """``task`` with another ``value`` for one of its ``task_entries``."""
    if isinstance(task, Mapping):
        prefix = f"{name}." if name else ""
        return {key: _with_entry(each, entry, value, f"{prefix}{key}") for key, each in task.items()}
    if isinstance(task, list | tuple) or np.ndim(task):
        items = [_with_entry(each, entry, value, f"{name or 'task'}[{i}]") for i, each in enumerate(task)]
        return np.array(items, task.dtype) if isinstance(task, np.ndarray) else items
    return value if (name or "task") == entry else task
