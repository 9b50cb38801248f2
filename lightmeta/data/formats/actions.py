"""What logged actions mean: choices or amounts, and in which units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightmeta.data.formats.observations import Convert
from lightmeta.data.formats.tables import Table, are_flags
from lightmeta.errors import ConfigError
from lightmeta.functional.choices import as_action
from lightmeta.spec import Spec

# Room for rounding, at the edge of the action space.
SLACK = 1e-4
# The share of a column that must lie outside some bounds, to be more than commands that the env clipped.
# It takes more to overrule the env's own units than [-1, 1].
BEYOND_UNIT, BEYOND_OWN = 0.1, 0.5


class Facts(NamedTuple):
    low: float
    high: float
    whole: bool
    one_hot: bool


class LoggedActions:
    """The actions of a whole dataset, in ``tables`` of equal width."""

    def __init__(self, tables: Sequence[Table], bounds: Any, flat: bool = False) -> None:
        self.flat = flat
        self.tables, self.width, self.path = tables, tables[0].width, tables[0].path
        self.bounds = None if bounds is None else _bounds(bounds, self.width)
        self.facts = [_facts(table) for table in tables]
        lows, highs, whole, one_hot = zip(*self.facts, strict=True)
        self.low, self.high, self.whole, self.one_hot = min(lows), max(highs), all(whole), all(one_hot)

    def space(self) -> tuple[tuple[int], Any]:
        """``action_shape`` and ``action_bounds``, where no env gives them."""
        if self.bounds is None:
            if self.one_hot:
                return (self.width,), None
            if self._are_choices():
                return (int(self.high) + 1,), None
        low, high = (_bounds((-1, 1), self.width) if self.bounds is None else self.bounds).tolist()
        return (self.width,), (tuple(low), tuple(high))

    def _are_choices(self) -> bool:
        integers = all(table.dtype.kind != "f" for table in self.tables)
        if self.whole and self.width == 1 and self.low >= 0:
            seen = {each for table in self.tables for chunk in table.chunks() for each in np.unique(chunk)}
            # Integers are meant as choices, of which a few may never have been taken.
            if len(seen) * (1 + integers) > self.high:
                return True
        elif not integers:
            return False
        raise ConfigError(
            f"{self.path} holds whole numbers from {self.low:g} to {self.high:g}, which could be amounts or "
            "choices. For amounts, set action_bounds. For choices, set env, or save one-hot rows."
        )

    def reader(self, spec: Spec) -> tuple[Convert, float]:
        """What turns the files' actions into an agent's, and the share of them that it clips."""
        if spec.action_fields:
            return self._composite_reader(spec)
        if self.width != spec.action_size and not (spec.discrete and self.width == 1):
            raise ConfigError(f"{self.path} has {self.width} columns, but the env needs {spec.action_size}.")
        return self._choice_reader(spec) if spec.discrete else self._amount_reader(spec)

    def _composite_reader(self, spec: Spec) -> tuple[Convert, float]:
        """The env's own values, if an action is one array. Otherwise rows as agents give them."""
        codec, (field, *others) = spec.actions, spec.action_fields
        if self.bounds is not None:
            raise ConfigError("action_bounds is for a Box of floats, but the env's actions are not one.")
        raw = not (others or self.flat) and self.width == len(field.shown)

        def convert(rows: np.ndarray) -> np.ndarray:
            return codec.join([rows.reshape(-1, *field.raw_shape)]) if raw else rows

        for table in self.tables:
            try:
                chunks = (torch.tensor(convert(chunk)) for chunk in table.chunks())
                valid = (torch.equal(each, as_action(each.clamp(-1, 1), codec.groups)) for each in chunks)
                fits = (raw or self.width == codec.size) and all(valid)
            except ConfigError as error:
                raise ConfigError(f"{table.path} does not fit the env. {error}") from None
            if not fits:
                raise ConfigError(
                    f"{table.path} must hold {codec.numbers} number(s) in [-1, 1] and then one-hot rows of "
                    f"{list(codec.groups)}. A Minari dataset can hold the env's own actions."
                )
        return convert, 0.0

    def _choice_reader(self, spec: Spec) -> tuple[Convert, float]:
        if self.bounds is not None:
            raise ConfigError("action_bounds is for continuous actions, but the env's are discrete.")
        choices, numbered = spec.action_start + np.arange(spec.action_size), self.width == 1
        for table, (low, high, whole, one_hot) in zip(self.tables, self.facts, strict=True):
            if not (one_hot or (numbered and whole and choices[0] <= low and high <= choices[-1])):
                numbers = f"whole numbers from {choices[0]} to {choices[-1]}"
                raise ConfigError(f"{table.path} must hold one-hot rows, or {numbers}.")
        return lambda actions: (actions == choices).astype(np.float32) if numbered else actions, 0.0

    def _amount_reader(self, spec: Spec) -> tuple[Convert, float]:
        bounds = self._units(np.array(spec.action_bounds)) if self.bounds is None else self.bounds
        if (outside := self._outside(bounds)).max() == 1:
            column = int(outside.argmax())
            raise ConfigError(
                f"action_bounds {bounds[:, column].tolist()} hold none of the actions in column {column} of "
                f"{self.path}. Set them in the units of the logs."
            )
        return lambda rows: _scaled(bounds, rows).clip(-1, 1).astype(np.float32), float(outside.mean())

    def _units(self, own: np.ndarray) -> np.ndarray:
        """The env's bounds or [-1, 1], if one holds every action and the other clearly does not."""
        unit = _bounds((-1, 1), self.width)
        beyond_own, beyond_unit = self._outside(own).max(), self._outside(unit).max()
        if not beyond_own and (beyond_unit > BEYOND_UNIT or np.array_equal(own, unit)):
            return own
        if not beyond_unit and beyond_own > BEYOND_OWN:
            return unit
        if beyond_own and beyond_unit:
            table = next(table for table in self.tables if _count_outside(table, own).any())
            raise ConfigError(
                f"{table.path} has actions from {self.low:g} to {self.high:g}, beyond the bounds of "
                f"{own.min():g} and {own.max():g}. Set action_bounds to the env's limits, in the "
                "units of the logs. Commands beyond those are then clipped."
            )
        raise ConfigError(
            f"{self.path} could hold the env's own actions, or those scaled to [-1, 1]. "
            f"Set action_bounds to {own.round(6).tolist()} or to [-1, 1]."
        )

    def _outside(self, bounds: np.ndarray) -> np.ndarray:
        """The share of each column that lies beyond ``bounds``."""
        counts = np.sum([_count_outside(table, bounds) for table in self.tables], 0)
        return counts / sum(table.rows for table in self.tables)


def _facts(table: Table) -> Facts:
    low, high, whole, one_hot = np.inf, -np.inf, True, table.width > 1
    for chunk in table.chunks():
        low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
        whole = whole and (chunk == chunk.round()).all()
        one_hot = one_hot and are_flags(chunk) and (chunk.sum(1) == 1).all()
    return Facts(low, high, bool(whole), bool(one_hot))


def _bounds(setting: Any, width: int) -> np.ndarray:
    """``[2, width]``."""
    try:
        low, high = bounds = np.array([np.broadcast_to(side, width) for side in setting], dtype=float)
        if np.isfinite(bounds).all() and (low < high).all():
            return bounds
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"action_bounds must be [low, high], each a number or {width} numbers, but is {setting}."
    )


def _scaled(bounds: np.ndarray, actions: np.ndarray) -> np.ndarray:
    low, high = bounds
    return (actions - (high + low) / 2) / ((high - low) / 2)


def _count_outside(table: Table, bounds: np.ndarray) -> np.ndarray:
    return np.sum([(np.abs(_scaled(bounds, chunk)) > 1 + SLACK).sum(0) for chunk in table.chunks()], 0)
