"""Tasks that change in the middle of a trial."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from lightmeta.envs.adapters.group import keeping_streams
from lightmeta.envs.family import Simulator, TaskFamily, host_flags
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError, TrainingError
from lightmeta.functional.choices import as_action, within
from lightmeta.spec import Spec

# The first steps that are compared; and, if tasks start alike, the most.
CHECKED_STEPS = (6, 1000)


class Changes(NamedTuple):
    """After each step, with the chance 1 / ``steps``, ``draw`` gives a trial another task."""

    steps: float
    draw: Callable[[np.random.Generator], Task]


class Schedule:
    """When each row's task changes, and to what. Row i draws from the seed plus i, whoever acts."""

    def __init__(self, changes: Changes, rows: int, seed: int) -> None:
        self._changes = changes
        self._streams = [np.random.default_rng([seed + row, 1]) for row in range(rows)]
        self._left = np.array([rng.geometric(1 / changes.steps) for rng in self._streams])

    def after_step(self, stepped: np.ndarray) -> dict[int, Task]:
        """The new task of each row that is due one, once the rows ``stepped [rows]`` have."""
        self._left -= stepped
        tasks = {}
        for row in np.flatnonzero(self._left == 0).tolist():
            tasks[row] = self._changes.draw(self._streams[row])
            self._left[row] = self._streams[row].geometric(1 / self._changes.steps)
        return tasks


def require_changeable(family: TaskFamily, spec: Spec, tasks: Sequence[Task], varied: Iterable[str]) -> None:
    """Refuse an env that plays on alike in another of ``tasks``, or with another value of one ``varied``."""
    first, rows = tasks[0], family.simulator_size(1)
    others = {"a new task": next((task for task in tasks if repr(task) != repr(first)), None)}
    if others["a new task"] is None:
        raise ConfigError("task_change_steps needs tasks that differ, but this env has one. Set data.vary.")
    for name in varied:
        values = (task[name] for task in tasks if name in task and repr(task[name]) != repr(first.get(name)))
        others |= {f"a new {name}": {**first, name: value} for value in islice(values, 1)}
    same = partial(np.array_equal, equal_nan=True)
    try:
        with keeping_streams(), closing(family.simulator(rows, torch.device("cpu"))) as simulator:
            ignored: list[str] = []
            for steps in sorted({min(steps, spec.episode_steps) for steps in CHECKED_STEPS}):
                play = partial(_play, simulator, spec, rows, steps)
                kept = play(first) if others else np.zeros(0)
                # An env that does not repeat itself, or whose tasks play alike, gives no evidence.
                others = {what: task for what, task in others.items() if same(kept, play(first, task))}
                ignored += [what for what, task in others.items() if not same(kept, play(task))]
                others = {what: task for what, task in others.items() if what not in ignored}
    except (ConfigError, TrainingError) as error:
        raise ConfigError(f"task_change_steps cannot be used. {error}") from None
    if ignored:
        raise ConfigError(
            f"task_change_steps cannot be used: this env takes up {ignored[-1]} only when it is reset or "
            "made. Its step must read what set_task sets, or an attribute that vary names."
        )


def _play(simulator: Simulator, spec: Spec, rows: int, steps: int, task: Task, *then: Task) -> np.ndarray:
    every, seen, rng = np.ones(rows, dtype=bool), [], np.random.default_rng(0)
    simulator.start([task] * rows, 0)
    for other in then:
        simulator.change_tasks([other] * rows, every)
    for _ in range(steps):
        action = torch.from_numpy(rng.uniform(0.1, 1, (rows, spec.action_size))).float()
        mask, groups = simulator.action_mask(), spec.actions.groups
        action = as_action(action, groups) if mask is None else within(action, mask.float(), groups)
        outcome = simulator.step(action, every)
        seen += [*outcome.observation[0].tolist(), float(outcome.reward[0])]
        if np.any(host_flags(outcome.terminated) | host_flags(outcome.truncated)):
            break
    return np.array(seen)
