"""A task as single numbers and words. The report reads them without importing torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def task_entries(task: Any, name: str = "") -> dict[str, Any]:
    """Each single number or word of a task, under a name such as ``goal[0]``."""
    if isinstance(task, Mapping):
        parts = [task_entries(value, f"{name}.{key}" if name else str(key)) for key, value in task.items()]
    elif isinstance(task, list | tuple) or np.ndim(task):
        parts = [task_entries(value, f"{name or 'task'}[{index}]") for index, value in enumerate(task)]
    else:
        return {name or "task": task.item() if isinstance(task, np.ndarray | np.generic) else task}
    return {key: value for part in parts for key, value in part.items()}
