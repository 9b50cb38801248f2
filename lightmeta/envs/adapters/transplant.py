"""Giving a running env what other constructor arguments would have given it."""

import inspect
from typing import Any

import numpy as np
import torch

# How far into an env's own objects, such as a motor inside a robot, its numbers are looked for.
DEPTH = 6
_VALUES = (int, float, str, np.ndarray, np.generic, torch.Tensor)


def transplant(running: Any, old: Any, new: Any, depth: int = DEPTH) -> None:
    """Set on ``running`` each value in which two fresh envs, ``old`` and ``new``, differ.

    ``running`` was made as ``old`` was. A value that it has changed since then is its state, and stays.
    """
    ours, before, after = map(_table, (running, old, new))
    for name in _keys(ours) & _keys(before) & _keys(after):
        if not _is_value(after[name]):
            if depth and after[name] is not before[name]:
                transplant(ours[name], before[name], after[name], depth - 1)
        elif (
            not _equal(before[name], after[name])
            and _equal(ours[name], before[name])
            and type(ours) is not tuple
        ):
            ours[name] = after[name]


def _table(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return tuple(value) if isinstance(value, tuple) else value
    return {} if inspect.isclass(value) or inspect.ismodule(value) else getattr(value, "__dict__", {})


def _keys(table: Any) -> set[Any]:
    return set(table if isinstance(table, dict) else range(len(table)))


def _is_value(value: Any) -> bool:
    return all(map(_is_value, value)) if isinstance(value, list | tuple) else isinstance(value, _VALUES)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    first, second = (
        each.numpy(force=True) if isinstance(each, torch.Tensor) else each for each in (first, second)
    )
    return isinstance(first, _VALUES) and bool(np.array_equal(first, second))
