"""Range checks for constructors. Each takes settings by name, and lets ``None`` pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from lightmeta.errors import ConfigError

_tolerance: ContextVar[tuple[Callable[[str], bool], list[str]] | None] = ContextVar("tolerance", default=None)


def _require(expected: str, holds: Callable[[float], bool], settings: dict[str, Any]) -> None:
    for name, setting in settings.items():
        if setting is not None and not all(math.isfinite(each) and holds(each) for each in np.ravel(setting)):
            raise ConfigError(f"{name} must be {expected}, but is {setting}.")


def finite(**settings: float | None) -> None:
    _require("a finite number", lambda _: True, settings)


def positive(**settings: float | Sequence[float] | None) -> None:
    _require("above 0", lambda value: value > 0, settings)


def non_negative(**settings: float | Sequence[float] | None) -> None:
    _require("0 or more", lambda value: value >= 0, settings)


def at_most(limit: int, **settings: float | Sequence[float] | None) -> None:
    _require(f"at most {limit:,}", lambda value: value <= limit, settings)


def fraction(**settings: float | None) -> None:
    _require("between 0 and 1", lambda value: 0 <= value <= 1, settings)


def one_of(options: Iterable[Any], **settings: Any) -> None:
    allowed = list(options)
    for name, setting in settings.items():
        if setting is not None and setting not in allowed:
            raise ConfigError(f"{name} must be one of {', '.join(map(str, allowed))}, but is {setting!r}.")


def unused(reason: str, **are_set: object) -> None:
    """Refuse the settings that ``are_set``, since they would have no effect. ``reason`` completes that."""
    for name in filter(are_set.get, are_set):
        if not ((tolerance := _tolerance.get()) and tolerance[0](name)):
            raise ConfigError(f"{name} would have no effect {reason}. Leave it out.")
        tolerance[1].append(f"The config's {name} has no effect {reason}.")


@contextmanager
def tolerating(names: Callable[[str], bool]) -> Iterator[list[str]]:
    """Inside, such settings may be ``unused``, and are listed: a shipped config has to serve any env."""
    token = _tolerance.set((names, notes := list[str]()))
    try:
        yield notes
    finally:
        _tolerance.reset(token)


def instance_of(kind: type, **settings: Any) -> None:
    for name, setting in settings.items():
        if setting is not None and not isinstance(setting, kind):
            raise ConfigError(f"{name} must be an instance of {kind.__name__}, but is {setting!r}.")
