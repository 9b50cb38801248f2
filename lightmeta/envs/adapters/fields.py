"""The fields of Gymnasium's spaces."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lightmeta.errors import ConfigError
from lightmeta.spaces import Codec, Field
from lightmeta.spec import GOAL_KEYS, Spec

Hide = Sequence[str | int]
ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

# An integer action with at most this many values is a choice. One with more is a magnitude, and is rounded.
MOST_CHOICES = 16
# The shorter and the longer side of the smallest image. Smaller grids of bytes are boards.
LEAST_IMAGE = (6, 8)
MOST_COLUMNS = 10_000_000
# In ``hide``: a number or a slice.
INDEX = r"(?:-?\d+|(?:-?\d+)?(?::(?:-?\d+)?){1,2})"


def spec_of_spaces(observation_space: Space, action_space: Space, hide: Hide = ()) -> Spec:
    """A spec that knows only the spaces."""
    fields = observation_fields(observation_space, hide)
    return Spec(observation_fields=fields, **_action_settings(action_space), episode_steps=1)


def _leaves(space: Space, place: Field) -> Iterator[tuple[Field, Space]]:
    """Each space below ``space`` that has no parts, with a field that says only where it is."""
    if not (isinstance(space, spaces.Dict | spaces.Tuple) and len(space)):
        yield place, space
        return
    is_tuple = isinstance(space, spaces.Tuple)
    for key, part in enumerate(space.spaces) if isinstance(space, spaces.Tuple) else space.items():
        path, tuples = (*place.keys, key), (*place.tuples, *[len(place.keys)] * is_tuple)
        name = ".".join(map(str, path))
        yield from _leaves(part, Field(name=name, shape=(), path=path * (path != (name,)), tuples=tuples))


def _array(place: Field, space: Any, what: str) -> Field:
    """A field that reads categories as categories, and all else as numbers."""
    if isinstance(space, spaces.Discrete):
        field = dataclasses.replace(place, kind="discrete", shape=(int(space.n),), start=int(space.start))
    else:
        field = dataclasses.replace(place, shape=tuple(map(int, space.shape)))
    if isinstance(space, spaces.MultiDiscrete):
        field = _bounded(field, space.start, space.start.astype(int) + space.nvec - 1, kind="categories")
    if field.size > MOST_COLUMNS:
        raise ConfigError(
            f"env has an {place.label(what)} that is {field.size:,} numbers when flat, but the limit is "
            f"{MOST_COLUMNS:,}. Shrink or split it with data.wrappers."
        )
    return field


def _bounded(field: Field, low: Any, high: Any, **changes: Any) -> Field:
    low, high = (tuple(np.broadcast_to(side, field.shape).astype(float).flat) for side in (low, high))
    return dataclasses.replace(field, low=tuple(map(float, low)), high=tuple(map(float, high)), **changes)


def observation_fields(space: Space, hide: Hide = ()) -> tuple[Field, ...]:
    """The fields that the agent sees, with the images last."""
    wanted = {re.sub(rf"\[\s*({INDEX})\s*\]", r".\1", str(entry)).lstrip("."): entry for entry in hide}
    fields, found, leaves = [], set(), list(_leaves(space, Field(shape=())))
    for place, part in leaves:
        if above := [name for name in wanted if f"{place.name}.".startswith(f"{name}.")]:
            found.update(above)
        elif isinstance(part, ARRAYS):
            field = _array(place, part, "observation")
            field = dataclasses.replace(field, kind="image") if _is_image(part, field) else field
            inside = {name: indices for name in wanted if (indices := _flat_indices(field, name))}
            found.update(inside)
            field = dataclasses.replace(field, hidden=tuple(sorted(set().union(*inside.values()))))
            fields += [field] if field.size else []
        elif not isinstance(part, spaces.Dict | spaces.Tuple):
            hiding = f"Leave it out with data.hide: [{place.name}], or convert" if place.name else "Convert"
            raise ConfigError(
                f"env has a {type(part).__name__} space as its {place.label('observation')}, which has no "
                f"fixed size. {hiding} it with data.wrappers."
            )
    if unknown := [entry for name, entry in wanted.items() if name not in found]:
        known = ", ".join(f"{place.name or 'an array'} of shape {part.shape}" for place, part in leaves[:8])
        raise ConfigError(f"hide names {unknown[0]}, but the observation holds {known}.")
    if not fields:
        raise ConfigError(f"{'hide leaves' if hide else 'env has'} nothing for the agent to see.")
    return tuple(sorted(fields, key=lambda field: field.kind == "image"))


def _is_image(space: Space, field: Field) -> bool:
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and 2 <= len(space.shape) <= 4):
        return False
    short, long = sorted(field.image_shape[:2])
    spans_a_byte = not space.low.any() and bool((space.high == 255).all())
    return spans_a_byte and short >= LEAST_IMAGE[0] and long >= LEAST_IMAGE[1]


def _flat_indices(field: Field, name: str) -> list[int]:
    """The entries of ``field`` that a name such as ``joints.2`` or ``1:3`` picks, as NumPy would."""
    prefix = "" if field.name is None else f"{field.name}."
    if not re.fullmatch(rf"{re.escape(prefix)}{INDEX}(\.{INDEX})*", name):
        return []
    if field.kind == "image":
        raise ConfigError(f"hide names {name}, which is part of an image. Crop it with data.wrappers.")
    entries = np.arange(math.prod(field.raw_shape)).reshape(field.raw_shape)
    try:
        return np.ravel(entries[tuple(map(_index, name.removeprefix(prefix).split(".")))]).tolist()
    except (IndexError, ValueError):
        return []


def _index(text: str) -> int | slice:
    return slice(*(int(each) if each else None for each in text.split(":"))) if ":" in text else int(text)


def centred(fields: Sequence[Field], samples: Sequence[np.ndarray]) -> tuple[Field, ...]:
    """``fields``, with an offset wherever ``samples [n, ...]`` of each move too little for float32 to see."""
    if {field.name for field in fields} >= set(GOAL_KEYS):
        return tuple(fields)  # Goals are compared with each other, so they keep one origin.
    result = []
    for field, values in zip(fields, samples, strict=True):
        if field.kind == "vector" and values.dtype.itemsize >= 4 and values.dtype != np.float32:
            rows = np.nan_to_num(values.reshape(len(values), -1).astype(float), posinf=0, neginf=0)
            far = np.abs(rows[0]) > 1e4 * np.maximum(1, np.ptp(rows, axis=0))
            field = dataclasses.replace(field, offset=tuple((far * rows[0]).tolist()) * bool(far.any()))
        result.append(field)
    return tuple(result)


def action_codec(space: Space) -> Codec:
    """One that gives actions in exactly the space's types."""
    fields = [_action_field(*leaf) for leaf in _leaves(space, Field(shape=()))]
    return Codec(sorted(fields, key=lambda field: bool(field.groups)), "action")


def _action_settings(space: Space) -> dict[str, Any]:
    first, *_ = fields = action_codec(space).fields
    if not first.keys and first.kind == "discrete" and first.dtype == "int64":
        return {"action_shape": first.shape, "action_bounds": None, "action_start": first.start}
    if not first.keys and first.kind == "vector" and _suits_float32(first):
        return {"action_shape": first.shape, "action_bounds": (first.low, first.high)}
    size = sum(field.size for field in fields)
    return {"action_shape": (size,), "action_bounds": None, "action_fields": fields}


def _suits_float32(field: Field) -> bool:
    low, high = np.array([field.low, field.high])
    return field.dtype == "float32" or (field.dtype == "float64" and all(high - low > 1e-3 * abs(high)))


def _action_field(place: Field, space: Space) -> Field:
    if not (isinstance(space, ARRAYS) and 0 not in (space.shape or ())):
        raise ConfigError(
            f"env has a {type(space).__name__} space as its {place.label('action')}, which is empty or has "
            "no fixed size. Convert it with a gymnasium.ActionWrapper in data.wrappers."
        )
    field = dataclasses.replace(_array(place, space, "action"), dtype=str(space.dtype))
    if isinstance(space, spaces.MultiBinary):
        return _bounded(field, 0, 1, kind="categories")
    if not isinstance(space, spaces.Box):
        return field
    field = _bounded(field, space.low, space.high)
    if not max(map(abs, field.low + field.high)) < 2**52:
        raise ConfigError(
            f"env has an {place.label('action')} that is unbounded: {space}. Give it finite bounds, with a "
            "wrapper in data.wrappers that sets action_space."
        )
    few = all(high - low < MOST_CHOICES for low, high in zip(field.low, field.high, strict=True))
    return dataclasses.replace(field, kind="categories") if few and space.dtype.kind != "f" else field
