"""The rewards that logged steps would have earned in another task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightmeta.catalog import FAMILIES
from lightmeta.data.formats.logs import Columns, Log
from lightmeta.data.mixing import Relabel
from lightmeta.envs.family import TaskFamily
from lightmeta.envs.registry import make_family
from lightmeta.envs.tasks import Task, task_numbers, with_arrays
from lightmeta.errors import ConfigError

# A folder's name rounds its goal, so a few steps at the goal's edge may disagree.
MOST_DISAGREEMENT = 0.02
# The most by which a reward may differ and still agree, as a share of the rewards' range.
MOST_ERROR = 0.02


def origin_family(description: Mapping[str, Any]) -> TaskFamily | None:
    """The family that a dataset was collected from, if it is built in and needs no extra."""
    data = description.get("settings", {}).get("data", {})
    entry = FAMILIES.get(data.get("env"))
    return make_family(data["env"], data["env_kwargs"]) if entry and not entry.extra else None


def why_not_relabel(family: TaskFamily | None, logs: Sequence[Log]) -> str | None:
    if family is None:
        return "it needs the reward function of an env. Set env"
    if not family.can_relabel:
        return "the env has no relabel(observation, action, next_observation, task), or its dynamics vary"
    if len(logs) < 2:
        return "there is only one task"
    example = family.example_task()
    for log in logs:
        if log.task is None or len(task_numbers(log.task)) != len(task_numbers(example)):
            return f"{log.name} does not name a task like {example}, in its task.json or after goal_"
    return None


def relabeller(family: TaskFamily, logs: Sequence[Log]) -> Relabel:
    """The family's reward function, once it is seen to reproduce the logs' own rewards."""
    example = family.example_task()
    tasks = []
    for log in logs:
        named = log.task if isinstance(log.task, Mapping) else _filled(example, iter(task_numbers(log.task)))
        tasks.append(with_arrays(named, example))

    def relabel(steps: Columns, index: int) -> np.ndarray:
        return family.relabel(steps["observation"], steps["action"], steps["next_observation"], tasks[index])

    checked = [(steps["reward"], relabel(steps, index)) for index, steps in enumerate(map(_spread_out, logs))]
    # Small units or a large offset must not let every reward pass.
    most = MOST_ERROR * np.ptp(np.concatenate([each for pair in checked for each in pair]))
    for index, (log, (logged, computed)) in enumerate(zip(logs, checked, strict=True)):
        allowed = np.minimum(5e-3 + 1e-3 * np.abs(logged), most + 1e-6 * np.abs(logged))
        wrong = 1 - (np.abs(computed - logged) <= allowed).mean()
        if wrong > MOST_DISAGREEMENT:
            raise ConfigError(
                f"mixing cannot relabel: {wrong:.0%} of the rewards in {log.name} differ from the env's for "
                f"the task {tasks[index]}. Check env_kwargs, or set mixing to none."
            )
    return relabel


def _spread_out(log: Log) -> Columns:
    """Some steps from all over ``log``."""
    first, (start, length) = log.episodes[0, 0], log.episodes[-1]
    return log.read(np.unique(np.linspace(first, start + length - 1, 2000).astype(int)))


def _filled(like: Task, numbers: Iterator[float]) -> Task:
    """``like`` with other numbers, in the order of ``task_numbers``."""
    if isinstance(like, Mapping):
        return {key: _filled(like[key], numbers) for key in sorted(like)}
    if isinstance(like, list | tuple) or np.ndim(like):
        return [_filled(item, numbers) for item in like]
    return next(numbers) if task_numbers(like) else like
