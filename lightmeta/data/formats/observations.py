"""What the columns of logged observations mean, given the env's spaces."""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from lightmeta.errors import ConfigError
from lightmeta.spaces import Field
from lightmeta.spec import Spec

Convert = Callable[[np.ndarray], np.ndarray]

# The kinds of field that a log holds as the env gave them. The others are flat already. Likeliest first.
LAYOUTS = [("vector", "categories"), (), ("vector", "categories", "discrete")]


def observation_readers(spec: Spec, path: str) -> dict[int, Convert]:
    """For each width that logs of ``spec`` can have, what turns their rows into flat observations."""
    readers: dict[int, Convert] = {}
    for raw in LAYOUTS:
        width = sum(_width(field, raw) for field in spec.observation_fields)
        readers.setdefault(width, partial(_flattened, spec, raw, path))
    return readers


def _width(field: Field, raw: Collection[str]) -> int:
    return math.prod(field.raw_shape) if field.kind in raw else field.size


def _flattened(spec: Spec, raw: Collection[str], path: str, rows: np.ndarray) -> np.ndarray:
    fields = spec.observation_fields
    parts = np.split(rows, np.cumsum([_width(field, raw) for field in fields])[:-1], 1)
    try:
        flat = [
            field.flatten(part.reshape(-1, *field.raw_shape)) if field.kind in raw else part
            for field, part in zip(fields, parts, strict=True)
        ]
    except ConfigError as error:
        raise ConfigError(f"The logs in {path} do not fit the env. {error}") from None
    return flat[0] if len(flat) == 1 else np.concatenate(flat, 1)
