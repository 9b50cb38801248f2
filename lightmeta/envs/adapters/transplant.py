"""Giving a running env what other constructor arguments would have given it."""

import inspect
from typing import Any

import numpy as np

# How far into an env's own objects, such as a motor inside a robot, its numbers are looked for.
DEPTH = 4
_VALUES = (int, float, str, list, tuple, np.ndarray, np.generic)


def transplant(running: Any, old: Any, new: Any, depth: int = DEPTH) -> None:
    """Set on ``running`` each value in which two fresh envs, ``old`` and ``new``, differ.

    ``running`` was made as ``old`` was. A value that it has changed since then is its state, and stays.
    """
    ours, before, after = map(_table, (running, old, new))
    for name in ours.keys() & before.keys() & after.keys():
        if not isinstance(after[name], _VALUES):
            if depth and after[name] is not before[name]:
                transplant(ours[name], before[name], after[name], depth - 1)
        elif not _equal(before[name], after[name]) and _equal(ours[name], before[name]):
            ours[name] = after[name]


def _table(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    return {} if inspect.isclass(value) or inspect.ismodule(value) else getattr(value, "__dict__", {})


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return isinstance(first, _VALUES) and bool(np.array_equal(first, second))
