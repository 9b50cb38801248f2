"""Logs as machines write them: a table for each run, whose rows hold a reading and the action then taken."""

import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Box

from lightmeta.data.formats.logs import Columns, Dataset, Known, Log, episodes_from_ends
from lightmeta.data.formats.sheets import Sheet, sheets_in
from lightmeta.envs.adapters.fields import centred, spec_of_spaces
from lightmeta.envs.adapters.wrappers import named_code, refusing
from lightmeta.errors import ConfigError
from lightmeta.spaces import Codec
from lightmeta.spec import Spec

# A step that takes so many times the usual time is a gap. Files may differ in their usual time by the second.
GAP, SAME_PERIOD = 1.5, 1.1
# Where nothing says how long an episode may be.
MOST_EPISODE_STEPS = 1000


class ColumnNames(NamedTuple):
    """``data.columns``."""

    observation: list[str]
    action: list[str]
    episode: str | None = None
    time: str | None = None
    reward: str | None = None
    terminated: str | None = None

    @classmethod
    def read(cls, setting: Any) -> Self:
        if not isinstance(setting, Mapping):
            raise ConfigError("columns must be a mapping, as in {observation: [angle], action: [torque]}.")
        if unknown := [key for key in setting if key not in cls._fields]:
            raise ConfigError(f"columns has {unknown[0]}, but takes only {', '.join(cls._fields)}.")
        given: dict[str, Any] = {}
        for key in cls._fields:
            value = setting.get(key)
            names = [*map(str, value if isinstance(value, list | tuple) else [value] * (value is not None))]
            if key in cls._field_defaults and len(names) > 1:
                raise ConfigError(f"columns must name one column as {key}, but names {len(names)}.")
            if key not in cls._field_defaults and not names:
                raise ConfigError(f"columns must name the columns of the {key}.")
            given[key] = next(iter(names), None) if key in cls._field_defaults else names
        return cls(**given)

    @property
    def all(self) -> list[str]:
        return [*self.observation, *self.action, *filter(None, self[2:])]


class MachineRun:
    """One file's steps. Each pairs a row with the next row's reading.

    Attributes:
        steps: ``observation``, ``action`` and ``next_observation [steps, columns]``, ``terminated [steps]``,
            and ``reward`` if a column holds it. All are in the machine's units.
        ends: ``[steps]``, true on the last of each episode.
        breaks: How many episodes ended at a gap in time, and how many at a missing value.
        period: The usual time of a step, if that is logged.
    """

    def __init__(self, path: Path, names: ColumnNames) -> None:
        sheet, self.path = Sheet(path, names.all), path
        self.units, count = sheet.units, len(sheet.rows)
        sheet.require_one_decimal_mark([*names.observation, *names.action, *filter(None, [names.reward])])
        observation, action = sheet.numbers(names.observation), sheet.numbers(names.action)
        outcome = {
            key: sheet.numbers([name])[:, 0]
            for key in ("reward", "terminated")
            if (name := getattr(names, key))
        }
        flags = np.nan_to_num(outcome.pop("terminated", np.zeros(count)))
        if len(odd := np.flatnonzero((flags != 0) & (flags != 1))):
            raise ConfigError(f"{sheet.place(odd[0])}, column {names.terminated}: it must be 0 or 1.")
        episode = sheet.labels(names.episode) if names.episode else flags.cumsum() - flags
        time = sheet.seconds(names.time) if names.time else np.zeros(count)

        # All of these are about the way from each row to the next.
        read = np.isfinite(observation).all(1) & np.isfinite(episode + time)
        acted = read & np.isfinite(np.column_stack([action, *outcome.values()])).all(1)
        goes_on, waits = np.diff(episode, append=np.nan) == 0, np.diff(time, append=np.nan)
        arrives = goes_on & np.roll(read, -1)
        self.period = _period(waits[read & arrives], sheet, names.time) if names.time else None
        in_time = (waits > 0) & (waits < GAP * self.period) if self.period else arrives
        # A reading that follows a terminal step is the episode's last, and starts no step.
        after_end = np.roll((flags == 1) & goes_on, 1)
        is_step = acted & ~after_end & ((arrives & in_time) | ((flags == 1) & ~goes_on))
        rows = np.flatnonzero(is_step)

        whole = acted | (read & ~goes_on) | after_end
        self.breaks = Counter(
            gaps=int((acted & arrives & ~in_time).sum()),
            missing=int((np.diff(whole, prepend=True) & ~whole).sum()),
        )
        self.rows, self.ends = sheet.rows[rows], (np.diff(rows, append=-1) != 1) | (flags[rows] == 1)
        self.steps = {"observation": observation[rows], "action": action[rows], "terminated": flags[rows]}
        self.steps["next_observation"] = observation[rows + goes_on[rows]]
        self.steps |= {key: column[rows] for key, column in outcome.items()}


def _period(waits: np.ndarray, sheet: Sheet, name: str) -> float | None:
    if not len(waits):
        return None
    if (period := float(np.median(waits))) <= 0:
        cause = (
            "runs backwards. Sort the rows" if period else "is too coarse to tell rows apart. Leave it out"
        )
        raise ConfigError(f"{sheet.path}, column {name}: the time {cause}.")
    return period


def read_machine_logs(root: Path, known: Known, columns: Any, reward_function: Any) -> Dataset:
    """A ``Log`` for each file. With neither a column nor a function for them, rewards are NaN."""
    names = ColumnNames.read(columns)
    if names.reward and reward_function:
        raise ConfigError("reward_function and columns.reward would both give the rewards. Remove one.")
    reward_of = reward_function and named_code(reward_function, "reward_function")
    every = [MachineRun(path, names) for path in sheets_in(root)]
    if not every:
        raise ConfigError(f"columns is set, but {root} holds no CSV or Parquet file.")
    if not (runs := [run for run in every if len(run.rows)]):
        raise ConfigError(f"{every[0].path} has no two whole rows in a row, and so no step.")
    _require_alike(runs)
    spec = known.spec or _inferred_spec(runs, known.action_bounds)
    if known.spec and known.action_bounds is not None:
        raise ConfigError("action_bounds cannot be set beside columns and an env. Log actions in its units.")
    longest = max(int(episodes_from_ends(run.ends)[:, 1].max()) for run in runs)
    limit = known.episode_steps or min(longest, MOST_EPISODE_STEPS)
    logs, clipped = [], 0
    for run in runs:
        steps = {
            name: _flat(codec, run.steps[name], name.removeprefix("next_"), run.path)
            for name, codec in zip(
                STEP_PARTS, [spec.observations, spec.actions, spec.observations], strict=True
            )
        }
        reward = _rewards(run, *reward_of) if reward_of else run.steps.get("reward", np.nan * run.rows)
        steps |= {"reward": reward.astype("f4"), "terminated": run.steps["terminated"].astype("f4")}
        clipped += _beyond_bounds(spec.actions, run.steps["action"])
        logs.append(_log(run, steps, limit))

    breaks, total = sum((run.breaks for run in every), Counter()), sum(len(run.rows) for run in runs)
    notes = [
        "Episodes that ended early: {gaps:,} at a gap in time, {missing:,} at a missing value.".format_map(
            breaks
        )
    ]
    notes = notes * bool(breaks) + [f"Longer episodes are cut every {limit:,} steps."] * (longest > limit)
    notes += [f"Without a step: {', '.join(run.path.name for run in every if run not in runs)}."] * (
        runs != every
    )
    if not known.spec and known.action_bounds is None and spec.action_bounds:
        ranges = ", ".join(f"{low:.4g} to {high:.4g}" for low, high in zip(*spec.action_bounds, strict=True))
        notes.append(f"Actions stay within the logged {ranges}.")
        notes.append("To test or fine-tune the agent in an env later, set action_bounds to that env's now.")
    spec = dataclasses.replace(spec, episode_steps=limit, has_action_mask=False)
    return Dataset(logs, spec, clipped=clipped / total, notes=notes)


STEP_PARTS = ("observation", "action", "next_observation")


def _require_alike(runs: Sequence[MachineRun]) -> None:
    for name in runs[0].units:
        by_unit = {run.units[name]: run.path for run in runs if run.units[name]}
        if len(by_unit) > 1:
            (unit, path), (other, there), *_ = by_unit.items()
            raise ConfigError(f"{path} has {name} in {unit}, but {there} has it in {other}.")
    periods = sorted((run.period, run.path) for run in runs if run.period)
    if periods and periods[-1][0] > SAME_PERIOD * periods[0][0]:
        (short, path), (long, other) = periods[0], periods[-1]
        raise ConfigError(f"{path} has a row every {short:.3g}, but {other} every {long:.3g}. Resample one.")


def _inferred_spec(runs: Sequence[MachineRun], bounds: Any) -> Spec:
    """Actions that are all whole numbers stay so."""
    observations, actions = (np.concatenate([run.steps[name] for run in runs]) for name in STEP_PARTS[:2])
    with refusing(f"action_bounds must be [low, high], each one number or {actions.shape[1]}."):
        low, high = (
            np.broadcast_to(np.asarray(side, float), actions.shape[1:]).copy()
            for side in ((actions.min(0), actions.max(0)) if bounds is None else bounds)
        )
        whole = all((each % 1 == 0).all() for each in (actions, low, high))
        kind: Any = np.int64 if whole else np.float32
        space = Box(low.astype(kind), high.astype(kind), dtype=kind)
    spec = spec_of_spaces(Box(-np.inf, np.inf, observations.shape[1:]), space)
    return dataclasses.replace(spec, observation_fields=centred(spec.observation_fields, [observations]))


def _parts(codec: Codec, table: np.ndarray) -> list[np.ndarray]:
    ends = np.cumsum([math.prod(field.raw_shape) for field in codec.fields])
    pairs = zip(codec.fields, np.split(table, ends[:-1], 1), strict=True)
    return [part.reshape(-1, *field.raw_shape) for field, part in pairs]


def _flat(codec: Codec, table: np.ndarray, key: str, path: Path) -> np.ndarray:
    if table.shape[1] != (width := sum(math.prod(field.raw_shape) for field in codec.fields)):
        raise ConfigError(f"columns names {table.shape[1]} as the {key}, but the env's has {width}: {codec}.")
    try:
        return codec.join(_parts(codec, table))
    except ConfigError as error:
        raise ConfigError(f"{path} does not fit the env. {error}") from None


def _beyond_bounds(codec: Codec, table: np.ndarray) -> int:
    """How many of the actions have a number that is clipped."""
    beyond = np.zeros(len(table), bool)
    for field, part in zip(codec.fields, _parts(codec, table), strict=True):
        if field.kind == "vector":
            (low, high), rows = field.limits, part.reshape(len(table), -1)
            beyond |= (abs(rows - rows.clip(low, high)) > 1e-6 * (high - low)).any(1)
    return int(beyond.sum())


def _rewards(run: MachineRun, function: Callable[..., Any], name: str) -> np.ndarray:
    with refusing(f"reward_function {name} failed on {run.path}."):
        rewards = np.asarray(function(*(run.steps[part].copy() for part in STEP_PARTS)), float)
    if rewards.shape not in ((count := len(run.rows),), (count, 1)):
        raise ConfigError(
            f"reward_function {name} must give a reward for each of {count} steps, but gave the shape "
            f"{rewards.shape}. It gets arrays with a row for each step."
        )
    if len(odd := np.flatnonzero(~np.isfinite(rewards))):
        raise ConfigError(
            f"reward_function {name} gave {rewards.flat[odd[0]]} for {run.path}, row {run.rows[odd[0]]}."
        )
    return rewards.ravel()


def _log(run: MachineRun, steps: Columns, limit: int) -> Log:
    starts, lengths = episodes_from_ends(run.ends).T
    clock = np.arange(len(run.ends)) - starts.repeat(lengths)
    episodes, digest = episodes_from_ends(run.ends | (clock % limit == limit - 1)), hashlib.sha256()
    for column in (*steps.values(), episodes):
        digest.update(column.tobytes())

    def read(rows: np.ndarray) -> Columns:
        return {name: column[rows] for name, column in steps.items()}

    return Log(str(run.path), None, episodes, read, digest.hexdigest())
