"""Reading an env's action mask, in any of the forms that envs give it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightmeta.errors import ConfigError
from lightmeta.spaces import Codec


def encode_mask(actions: Codec, mask: Any, rows: int) -> np.ndarray:
    """``[rows, size]``, true on what may be chosen and on every number.

    A mask has a flag for each value of each choice: in one array, or in the form of the space. A batch
    has the envs as the first axis of each array, or is a list with each env's mask.
    """
    if _is_by_env(mask, rows):
        return np.concatenate([encode_mask(actions, each, 1) for each in mask])
    if isinstance(mask, Mapping) or (actions.fields[0].keys and _has_parts(mask)):
        flags = [_flags(mask, rows, field.size, field.keys) for field in actions.fields if field.groups]
    else:
        flags = [_flags(mask, rows, actions.size - actions.numbers)]
    return np.concatenate([np.ones((rows, actions.numbers), dtype=bool), *flags], 1)


def _has_parts(mask: Any) -> bool:
    """Whether ``mask`` is a sequence of more than flags."""
    if not isinstance(mask, tuple | list):
        return False
    return any(isinstance(each, Mapping | tuple | list | None) or np.ndim(each) for each in mask)


def _holds_batch(mask: Any, rows: int) -> bool:
    """Whether an array or a list in ``mask`` could have the envs as its first axis."""
    if isinstance(mask, Mapping | tuple):
        return any(_holds_batch(each, rows) for each in (mask if isinstance(mask, tuple) else mask.values()))
    nested = _has_parts(mask) or getattr(mask, "ndim", 0) > 1 or _is_objects(mask)
    return nested and len(mask) == rows


def _is_objects(mask: Any) -> bool:
    """Gymnasium batches what is not an array as one object for each env."""
    return isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim > 0


def _is_by_env(mask: Any, rows: int) -> bool:
    """Whether ``mask`` has an item for each env, rather than for each part of an action."""
    if not (_is_objects(mask) or _has_parts(mask)) or len(mask) != rows:
        return False
    if _is_objects(mask) or rows == 1:
        return not isinstance(mask, tuple)
    if (batches := _holds_batch(tuple(mask), rows)) and isinstance(mask, list):
        raise ConfigError(
            f"action_mask lists {rows} items, which could be the envs or the parts of an action. Give one "
            "array with a row for each env, a tuple of such arrays, or a list with a tuple for each env."
        )
    return not batches


def _flags(mask: Any, rows: int, size: int | None, keys: Sequence[str | int] = ()) -> np.ndarray:
    """``[rows, size]``, from the part of ``mask`` that ``keys`` lead to."""
    if mask is None and size is not None:
        return np.ones((rows, size), dtype=bool)
    if _is_by_env(mask, rows):
        return np.concatenate([_flags(each, 1, size, keys) for each in mask])
    if keys:
        present = mask if isinstance(mask, Mapping) else range(len(mask) if _has_parts(mask) else 0)
        if keys[0] not in present:
            raise ConfigError(f"action_mask must have the form of the space, but its {keys[0]!r} is missing.")
        return _flags(mask[keys[0]], rows, size, keys[1:])
    if _has_parts(mask):
        flags = np.concatenate([_flags(part, rows, None) for part in mask], 1)
    else:
        flags = np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask)
    fits = (rows == 1 or (flags.ndim > 1 and len(flags) == rows)) and size in (None, flags.size // rows)
    if not (fits and flags.dtype.kind in "biuf" and (flags == flags.astype(bool)).all()):
        raise ConfigError(
            f"action_mask must hold a 0 or a 1 for each value of each choice, {size or 'all'} for an env, "
            f"but is {np.array2string(flags, threshold=12, max_line_width=200)} of shape {flags.shape}."
            + f" Its first axis must be the {rows} envs." * (rows > 1)
            + " A MultiBinary entry takes two flags, and not Gymnasium's 0, 1 or 2."
            * (2 * flags.size == rows * (size or 0))
        )
    return flags.reshape(rows, -1).astype(bool)
