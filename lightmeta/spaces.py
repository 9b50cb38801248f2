"""Between an env's own values and flat rows: one codec for observations and actions, in NumPy or torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightmeta.errors import ConfigError

Array = Any
"""A NumPy array or a tensor. A result is of the same kind as its input, and on the same device."""


@dataclass(frozen=True, kw_only=True)
class Field:
    """One array of an observation or of an action: a leaf of its Dicts and Tuples.

    Attributes:
        name: Its keys, joined by dots, or ``None`` if it is the whole space.
        kind: A ``vector`` is flattened, a ``discrete`` value becomes one-hot, as does each entry of
            ``categories``, and an ``image`` of bytes is flattened with its channels last.
        shape: The array's shape, or ``(classes,)`` for a discrete value.
        start: The smallest discrete value.
        low: Each entry's least value, for categories and for an action's vector, which is scaled to [-1, 1].
        high: Each entry's greatest value.
        dtype: The type in which the env takes it, if it is an action.
        path: Its keys, unless ``name`` is the only one.
        tuples: The depths along ``path`` at which a Tuple stands, and not a Dict.
        hidden: The flat indices that are left out.
        offset: Taken off each entry of a vector that lies too far from 0 for float32.
    """

    name: str | None = None
    kind: Literal["vector", "discrete", "categories", "image"] = "vector"
    shape: tuple[int, ...]
    start: int = 0
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    dtype: str | None = None
    path: tuple[str | int, ...] = ()
    tuples: tuple[int, ...] = ()
    hidden: tuple[int, ...] = ()
    offset: tuple[float, ...] = ()

    @property
    def keys(self) -> tuple[str | int, ...]:
        return self.path or (() if self.name is None else (self.name,))

    @property
    def raw_shape(self) -> tuple[int, ...]:
        """The shape of one value, as the env has it."""
        return () if self.kind == "discrete" else self.shape

    @cached_property
    def shown(self) -> np.ndarray:
        """The flat indices that are not hidden."""
        return np.delete(np.arange(math.prod(self.raw_shape)), list(self.hidden))

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """The length of each of its one-hot rows."""
        if self.kind == "categories":
            return tuple(int(self.high[entry] - self.low[entry]) + 1 for entry in self.shown)
        return self.shape if self.kind == "discrete" else ()

    @cached_property
    def size(self) -> int:
        """Its length when flat."""
        return sum(self.groups) or math.prod(self.shape) - len(self.hidden)

    @cached_property
    def entries(self) -> np.ndarray:
        """For each flat column, the raw entry that it comes from."""
        return self.shown.repeat(self.groups or 1)

    @cached_property
    def _classes(self) -> np.ndarray:
        """For each one-hot column, the value that it stands for."""
        starts = np.array(self.low or [self.start], dtype=np.int64)[self.shown]
        return np.concatenate([start + np.arange(n) for start, n in zip(starts, self.groups, strict=True)])

    @property
    def image_axes(self) -> tuple[int, ...]:
        """An image's axes, with height and width first. Stacked frames count as channels."""
        if len(self.shape) == 4:
            return (1, 2, 0, 3)
        channels_first = len(self.shape) == 3 and self.shape[0] < self.shape[-1]
        return (1, 2, 0) if channels_first else (0, 1, 2)[: len(self.shape)]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """An image's height, width and channels."""
        height, width, *channels = (self.shape[axis] for axis in self.image_axes)
        return height, width, math.prod(channels)

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The values that -1 and 1 stand for. In float32 they are rounded inwards, to stay in the space."""
        exact = np.array([self.low, self.high], dtype=np.float64)
        if self.dtype != "float32":
            # Each whole number gets an equal share of [-1, 1].
            margin = 0.5 * (np.dtype(self.dtype).kind != "f")
            return exact[0] - margin, exact[1] + margin
        low, high = exact.astype(np.float32)
        inner_low = np.where(low < exact[0], np.nextafter(low, high), low)
        return inner_low, np.where(high > exact[1], np.nextafter(high, low), high)

    @cached_property
    def _range(self) -> tuple[np.ndarray, ...]:
        low, high = self.limits
        return low, high, (high + low) / 2, (high - low) / 2

    def label(self, what: str) -> str:
        """How a message names it, as in ``observation['arm'][0]``."""
        return what + "".join(f"[{key!r}]" for key in self.keys)

    def flatten(self, values: Any, what: str = "observation", *, check: bool = True) -> Array:
        """Turn a batch of raw values into float32 rows ``[batch, size]``. ``check`` needs the host."""
        values = self._as_batch(values, what)
        if self.kind == "image":
            if check and "float" in str(values.dtype) and 0 < values.max() <= 1:
                raise ConfigError("Images must be the env's own bytes, 0 to 255, but are scaled to [0, 1].")
            axes = (0, *(1 + axis for axis in self.image_axes))
            values = values.float().permute(axes) if isinstance(values, Tensor) else values.transpose(axes)
        rows = values.reshape(-1, math.prod(self.raw_shape))
        if self.groups:
            return self._one_hot(rows, what, check)
        if self.offset:
            rows = cast(rows, "float64") - constant(np.array(self.offset), rows)
        if self.low:
            low, high = (constant(side, rows) for side in self.limits)
            rows = ((2 * cast(rows, "float64") - high - low) / (high - low + (high == low))).clip(-1, 1)
        return cast(rows[:, constant(self.shown, rows)] if self.hidden else rows, "float32")

    def _as_batch(self, values: Any, what: str) -> Array:
        try:
            values = values if isinstance(values, Tensor) else np.asarray(values)
        except ValueError:
            raise ConfigError(f"Each {self.label(what)} must have shape {self.raw_shape}.") from None
        if isinstance(values, np.ndarray) and values.dtype.kind not in "biuf":
            raise ConfigError(f"Each {self.label(what)} must hold numbers, but one is {values.flat[0]!r}.")
        shape = tuple(values.shape[1:])
        lone = math.prod(shape) == math.prod(self.raw_shape) == 1
        if values.ndim == 0 or not (shape == self.raw_shape or lone):
            raise ConfigError(f"Each {self.label(what)} must have shape {self.raw_shape}, but has {shape}.")
        return values

    def _one_hot(self, rows: Array, what: str, check: bool) -> Array:
        spread = rows if self.kind == "discrete" else rows[:, constant(self.entries, rows)]
        if isinstance(spread, Tensor) and not spread.is_floating_point():
            spread = spread.long()  # torch compares few other types with it.
        hot = spread == constant(self._classes, rows)
        if check and hot.sum() != len(rows) * len(self.groups):
            for row in rows.tolist():
                for entry in self.shown:
                    if row[entry] not in (classes := self._classes[self.entries == entry]):
                        where = self.label(what) + f"[{entry}]" * (self.kind == "categories")
                        raise ConfigError(
                            f"{where} is {row[entry]}, but its space holds only the whole numbers from "
                            f"{classes[0]} to {classes[-1]}."
                        )
        return cast(hot, "float32")

    @cached_property
    def _columns_by_group(self) -> np.ndarray:
        """``[groups, longest]``. A short group repeats its last column, which never changes an argmax."""
        ends = np.cumsum(self.groups)[:, None]
        return np.minimum(ends - np.array(self.groups)[:, None] + np.arange(max(self.groups)), ends - 1)

    def unflatten(self, rows: Array) -> Array:
        """The inverse of ``flatten``, if nothing is hidden. Any finite action gives a member of its space."""
        rows = self.shown_values(rows).reshape(-1, *self.raw_shape)
        return cast(rows, self.dtype) if self.dtype else rows

    def shown_values(self, rows: Array) -> Array:
        """The raw values of the entries that are not hidden, ``[batch, entries]``, or else an image's."""
        if self.kind == "discrete":
            rows = rows.argmax(-1)[:, None] + self.start
        elif self.groups:
            columns = self._columns_by_group
            starts = constant(self._classes[columns[:, 0]], rows)
            rows = rows[:, constant(columns, rows)].argmax(-1) + starts
        elif self.low:
            low, high, middle, reach = (constant(each, rows) for each in self._range)
            rows = (middle + reach * rows).clip(low, high)
            if "float" not in str(self.dtype):
                rows = rows.round().clip(low + 0.5, high - 0.5)
        elif self.offset:
            rows = rows + constant(np.array(self.offset)[self.shown], rows)
        elif self.kind == "image":
            rows = rows.reshape(-1, *(self.shape[axis] for axis in self.image_axes))
            axes = (0, *(1 + np.argsort(self.image_axes)).tolist())
            rows = rows.permute(axes) if isinstance(rows, Tensor) else rows.transpose(axes)
        return rows


class Codec:
    """Turns the values of a space, a tree of fields, into flat float32 rows and back.

    Attributes:
        fields: In their flat order. An observation ends with its images, and an action with its one-hot rows.
        size: The length of a row.
        groups: The length of each one-hot row.
        numbers: How many columns are not one-hot.
    """

    def __init__(self, fields: Sequence[Field], what: str) -> None:
        self.fields, self.what = tuple(fields), what
        self.size = sum(field.size for field in fields)
        self.groups = tuple(length for field in fields for length in field.groups)
        self.numbers = self.size - sum(self.groups)

    def __str__(self) -> str:
        return ", ".join(
            f"{field.name or ''} {field.kind} {field.groups or field.shape}".lstrip()
            + f" without {list(field.hidden)}" * bool(field.hidden)
            for field in self.fields
        )

    def pick(self, value: Any, field: Field) -> Any:
        """One field of a raw value, or of a batch of them."""
        try:
            return reduce(lambda branch, key: branch[key], field.keys, value)
        except (LookupError, TypeError):
            raise ConfigError(f"{field.label(self.what)} is missing from the {self.what}.") from None

    def encode(self, batch: Any) -> Array:
        """``[batch, size]``, for a tree whose arrays each have the batch as their first axis."""
        return self.join([self.pick(batch, field) for field in self.fields])

    def encode_each(self, values: Sequence[Any]) -> np.ndarray:
        """``[batch, size]``, for one raw value from each env."""
        return self.join([[self.pick(v, f) for v in values] if f.keys else values for f in self.fields])

    def join(self, arrays: Sequence[Any], *, check: bool = True) -> Array:
        """``[batch, size]``, for a batch of each field."""
        pairs = zip(self.fields, arrays, strict=True)
        parts = [field.flatten(array, self.what, check=check) for field, array in pairs]
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def split(self, rows: Array) -> list[Array]:
        """The inverse of ``join``."""
        return [field.unflatten(part) for field, part in self._parts(rows)]

    def shown_values(self, rows: Array) -> list[tuple[Field, Array]]:
        """Each field but the images, with its entries ``[batch, entries]`` in the env's own units."""
        return [(each, each.shown_values(part)) for each, part in self._parts(rows) if each.kind != "image"]

    def _parts(self, rows: Array) -> list[tuple[Field, Array]]:
        bounds = pairwise(accumulate((field.size for field in self.fields), initial=0))
        return [(field, rows[:, a:b]) for field, (a, b) in zip(self.fields, bounds, strict=True)]

    def decode(self, rows: Array) -> Any:
        """The inverse of ``encode``."""
        return self.tree(self.split(rows))

    def decode_each(self, rows: np.ndarray) -> Sequence[Any]:
        """The inverse of ``encode_each``."""
        arrays = self.split(rows)
        # A Box without axes holds arrays, where a Discrete holds integers.
        columns = [
            array if field.raw_shape or field.kind == "discrete" else [np.asarray(each) for each in array]
            for field, array in zip(self.fields, arrays, strict=True)
        ]
        return [self.tree(each) for each in zip(*columns, strict=True)] if self.fields[0].keys else columns[0]

    def tree(self, values: Sequence[Any]) -> Any:
        """Put one value for each field back into the space's Dicts and Tuples."""
        return _branch(list(zip(self.fields, values, strict=True)), 0)


def _branch(leaves: list[tuple[Field, Any]], depth: int) -> Any:
    if len(leaves[0][0].keys) == depth:
        return leaves[0][1]
    children: dict[Any, list[tuple[Field, Any]]] = {}
    for leaf in leaves:
        children.setdefault(leaf[0].keys[depth], []).append(leaf)
    if depth in leaves[0][0].tuples:
        return tuple(_branch(children[index], depth + 1) for index in sorted(children))
    return {key: _branch(child, depth + 1) for key, child in children.items()}


def constant(values: np.ndarray, like: Array) -> Array:
    return torch.tensor(values, device=like.device) if isinstance(like, Tensor) else values


def cast(values: Array, dtype: str) -> Array:
    """``values`` in another type. An array is always copied, so an env may reuse its own."""
    return values.to(getattr(torch, dtype)) if isinstance(values, Tensor) else values.astype(dtype)


def concatenate(parts: Sequence[Array]) -> Array:
    """Join ``[batch, n]`` parts. If any is a tensor, the others go to its device."""
    if (like := next((part for part in parts if isinstance(part, Tensor)), None)) is None:
        return np.concatenate(parts, 1)
    return torch.cat([torch.as_tensor(part, device=like.device) for part in parts], 1)
