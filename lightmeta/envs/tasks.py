"""Tasks as plain data, as named numbers, and as vectors."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeta.spec import Spec, TaskFields

Task = Any
"""Plain data that tells one MDP of a family from the others, such as ``{"goal": [0.3, -0.5]}``."""


def task_numbers(task: Task) -> list[float]:
    """The numbers in a task, with a mapping's in the order of its sorted keys."""
    if isinstance(task, Mapping):
        return task_numbers([task[key] for key in sorted(task)])
    if isinstance(task, list | tuple):
        return [number for item in task for number in task_numbers(item)]
    if isinstance(task, np.ndarray | np.generic):
        return task_numbers(task.tolist())
    return [float(task)] if isinstance(task, int | float) else []


def task_parameters(task: Task, name: str = "") -> dict[str, Any]:
    """The values of a task in the order of its numbers, under their keys, which dots join."""
    if not isinstance(task, Mapping):
        return {name or "task": task}
    parts = (task_parameters(task[key], f"{name}.{key}" if name else str(key)) for key in sorted(task))
    return {key: value for part in parts for key, value in part.items()}


def task_fields(tasks: Sequence[Task]) -> TaskFields:
    """The name and shape of each numeric parameter, if all ``tasks`` have the same ones."""
    layouts = {
        tuple((name, _shape(value)) for name, value in task_parameters(task).items() if task_numbers(value))
        for task in tasks
    }
    return layouts.pop() if len(layouts) == 1 else ()


def _shape(value: Any) -> tuple[int, ...]:
    """That of a regular array of numbers. Those of anything else form one row."""
    shape, count = np.array(value, dtype=object).shape, len(task_numbers(value))
    return shape if math.prod(shape) == count else (count,)


def with_arrays(task: Task, like: Task) -> Task:
    """``task`` with arrays wherever ``like`` has them. Configs and JSON hold only lists."""
    if isinstance(task, Mapping) and isinstance(like, Mapping):
        return {key: with_arrays(value, like.get(key)) for key, value in task.items()}
    return np.array(task) if isinstance(like, np.ndarray) else task


def between(first: Task, second: Task, share: float, names: Container[str], name: str = "") -> Task:
    """``first``, with the parameters in ``names`` moved the ``share`` of the way to those of ``second``."""
    if isinstance(first, Mapping):
        return {
            key: between(value, second.get(key, value), share, names, f"{name}.{key}" if name else str(key))
            for key, value in first.items()
        }
    if (name or "task") not in names or np.shape(first) != np.shape(second):
        return first
    start = np.asarray(first, float)
    mixed = start + share * (np.asarray(second, float) - start)
    return mixed if isinstance(first, np.ndarray) else mixed.tolist()


def is_numeric(value: Any) -> bool:
    """Whether it is a number or a regular array of them."""
    entries = np.array(value, dtype=object).ravel()
    return all(isinstance(each, int | float | np.number) and not isinstance(each, bool) for each in entries)


def is_real(value: Any) -> bool:
    """Whether it is numeric, and holds a float."""
    return is_numeric(value) and np.asarray(value).dtype.kind == "f"


def task_vectors(tasks: Sequence[Task], size: int, device: torch.device) -> Tensor:
    """``[tasks, size]``. A task with another count of numbers is cut or padded to fit."""
    rows = [(task_numbers(task) + [0.0] * size)[:size] for task in tasks] if size else []
    return torch.tensor(rows, dtype=torch.float32, device=device).view(len(tasks), size)


def trained_vectors(tasks: Sequence[Task], spec: Spec, device: torch.device) -> Tensor:
    """``task_vectors`` of only the parameters that training tasks have. A test task may have more."""
    names = [name for name, _ in spec.task_fields]
    if names and any(isinstance(task, Mapping) and sorted(task) != names for task in tasks):
        tasks = [[*map(task_parameters(task).get, names)] for task in tasks]
    return task_vectors(tasks, spec.task_size, device)
