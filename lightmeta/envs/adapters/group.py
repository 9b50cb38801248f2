"""Several Gymnasium envs that are stepped in turn, in this process."""

import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from lightmeta.envs.adapters.parameters import Parameterized
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError, LightmetaError, TrainingError
from lightmeta.masks import encode_mask
from lightmeta.spaces import Codec

# How many steps show whether two copies of an env disturb each other.
INDEPENDENCE_STEPS = 3
_PLAIN = frozenset([float, int, bool, np.float64, np.float32, np.bool_])


class Reading(NamedTuple):
    """How to talk to an env. ``masks`` says whether it lists the allowed actions."""

    observations: Codec
    actions: Codec
    masks: bool


class Results(NamedTuple):
    """Every env's flat observation and mask, and its reward, dense reward, success, terminated, truncated.

    ``infos [envs, 1]`` holds the numbers of each env's ``info``, if they were asked for, and else ``None``.
    """

    observations: np.ndarray
    masks: np.ndarray
    numbers: np.ndarray
    infos: np.ndarray


def crash_message(error: BaseException) -> str:
    """What an env raised, and where."""
    if isinstance(error, LightmetaError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"


@contextmanager
def naming_crashes(where: Callable[[], str]) -> Iterator[None]:
    """Turn what an env raises into one line. An env that exits has crashed too, whatever its status."""
    try:
        yield
    except TrainingError:
        raise
    except (Exception, SystemExit) as error:
        raise TrainingError(f"The env crashed in {where()}. {crash_message(error)}") from error


@contextmanager
def keeping_streams() -> Iterator[None]:
    """Undo what an env does to the global random streams."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python)
    np.random.set_state(numpy)


def attribute(env: Any, name: str) -> Any:
    """That of the outermost wrapper that has it, or of the env; ``None`` if none does."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper) and not hasattr(env, name):
        env = env.env
    return getattr(env, name, None)


def mask_of(env: Any, info: Mapping[str, Any]) -> Any:
    """The raw mask of what ``env`` allows now, if it has one."""
    if (mask := info.get("action_mask")) is not None:
        return mask
    found = attribute(env, "action_masks")
    return found() if callable(found) else found


def require_announced(info: Mapping[str, Any], actions: Codec) -> None:
    """Refuse a mask from an env that had none when it was first looked at."""
    if actions.groups and info.get("action_mask") is not None:
        raise ConfigError(
            "Its info holds an action_mask only now and then. Give one from the first reset on."
        )


def unpacked(result: Any, call: str) -> tuple[Any, ...]:
    """What an env's ``reset`` or ``step`` gave, which in Gym before 0.26 was less."""
    names = ["observation", *["reward", "terminated", "truncated"] * (call == "step"), "info"]
    if not (isinstance(result, tuple | list) and len(result) == len(names)):
        given = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise ConfigError(f"Its {call} must return ({', '.join(names)}), as in Gymnasium, but gave {given}.")
    return tuple(result)


def _number(value: Any) -> float:
    """A scalar, or an array or a tensor of one element."""
    return (value if hasattr(value, "item") else np.array(value)).item()


def info_values(info: Mapping[str, Any], shape: tuple[int, ...] = (), prefix: str = "") -> dict[str, Any]:
    """The numbers of that ``shape`` in ``info``, under their keys, which dots join.

    A NaN becomes a negative one, since a positive NaN stands for a step that lacks the key.
    """
    found: dict[str, Any] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            found |= info_values(value, shape, f"{prefix}{key}.")
        elif isinstance(value, int | float | np.generic | np.ndarray | torch.Tensor):
            array = np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)
            if array.dtype.kind in "biuf" and array.shape in (shape, (*shape, 1)):
                found[f"{prefix}{key}"] = numbers = array.reshape(shape).astype(np.float64)
                numbers[np.isnan(numbers)] = -np.nan
    return found


class EnvGroup:
    """Envs that each keep a task. Only the wanted rows move, and nothing resets by itself.

    Copies are made when they are first needed, and serve training and evaluation alike.
    """

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        self.make = make
        self.envs: list[gymnasium.Env] = []

    def first(self) -> gymnasium.Env:
        if not self.envs:
            self.envs.append(self.make())
        return self.envs[0]

    @torch.enable_grad()
    def grow(self, count: int, reading: Reading, examples: Sequence[Task]) -> None:
        """Have at least ``count`` envs. ``examples`` are two tasks that they can run."""
        self.reading, had = reading, len(self.envs)
        while len(self.envs) < count:
            with naming_crashes(self._making):
                self.envs.append(self.make())
        if had < 2 <= count:
            self._require_independent(examples)

    def _making(self) -> str:
        advice = ". If there is only one of it, set data.num_envs to 1" * bool(self.envs)
        return f"the constructor of its copy {len(self.envs) + 1}{advice}"

    def _require_independent(self, tasks: Sequence[Task]) -> None:
        def play(disturbed: bool) -> np.ndarray:
            rng, mine, seen = np.random.default_rng(0), np.array([True, False]), []
            self._blank(tasks)
            results = self._begin(mine, [0, 1])
            for step in range(INDEPENDENCE_STEPS):
                actions = rng.uniform(0.1, 1, results.masks.shape).astype(np.float32)
                if disturbed:
                    with keeping_streams():
                        self.advance(actions * self._begin(~mine, [0, 1 + step]).masks, ~mine)
                results = self.advance(actions * results.masks, mine)
                seen += [results.observations[0], results.numbers[0]]
                if results.numbers[0, 3:].any():
                    break
            return np.concatenate(seen)

        same = partial(np.array_equal, equal_nan=True)

        # An env that does not repeat itself when alone gives no evidence.
        if self.envs[0].unwrapped is self.envs[1].unwrapped or (
            same(alone := play(False), play(False))
            and not same(alone, disturbed := play(True))
            and same(disturbed, play(True))
        ):
            raise TrainingError(
                "An env's steps depend on the tasks of the other envs, or on their steps: its copies share a "
                "simulator. Keep that in the instance, and not in a class attribute, a default argument or a "
                "global, or set data.num_envs to 1."
            )

    def start(self, tasks: Sequence[Task], seeds: Sequence[int]) -> Results:
        """Give the first envs each a task, and reset them with their seeds."""
        self._blank(tasks)
        return self._begin(np.ones(len(tasks), dtype=bool), seeds)

    def _blank(self, tasks: Sequence[Task]) -> None:
        self.tasks, (observations, actions, _) = tasks, self.reading
        self._observations = np.zeros((len(tasks), observations.size), dtype=np.float32)
        self._masks = np.ones((len(tasks), actions.size), dtype=bool)

    def _begin(self, rows: np.ndarray, seeds: Sequence[int]) -> Results:
        return self._each(rows, lambda row: self._reset(row, seeds[row]), "set_task or reset")

    def change(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        """Let the episodes of ``rows`` go on in their ``tasks``."""
        self.tasks = tasks
        with naming_crashes(lambda: f"set_task, in mid-episode and in the task {tasks[row]}"):
            for row in rows.nonzero()[0].tolist():
                env = self.envs[row]
                (env.change_task if isinstance(env, Parameterized) else attribute(env, "set_task"))(
                    tasks[row]
                )

    def restart(self, rows: np.ndarray) -> Results:
        return self._each(rows, self._reset, "reset")

    def _reset(self, row: int, seed: int | None = None) -> tuple[Any, ...]:
        """A reset in the form of a step. With a ``seed`` it begins a trial, and so first sets the task."""
        env = self.envs[row]
        if seed is not None and (set_task := attribute(env, "set_task")):
            set_task(self.tasks[row])
        observation, info = unpacked(env.reset() if seed is None else env.reset(seed=seed), "reset")
        return observation, 0, False, False, info

    def advance(self, actions: np.ndarray, rows: np.ndarray, reported: np.ndarray | None = None) -> Results:
        """Take flat ``actions [envs, action_size]``, and keep the ``info`` of the ``reported`` rows."""
        raw = self.reading.actions.decode_each(actions)
        return self._each(rows, lambda row: unpacked(self.envs[row].step(raw[row]), "step"), "step", reported)

    def _each(
        self,
        rows: np.ndarray,
        call: Callable[[int], tuple[Any, ...]],
        doing: str,
        reported: np.ndarray | None = None,
    ) -> Results:
        """The results of every env, after ``call`` has given those of a step for each of ``rows``."""
        (codec, actions, masked), indices = self.reading, rows.nonzero()[0].tolist()
        numbers, observations = np.zeros((len(rows), 5), dtype=np.float32), []
        signals: list[Any] = []
        infos = np.empty((len(rows), 1), dtype=object)
        with naming_crashes(lambda: f"{doing}, in the task {self.tasks[row]}"):
            for row in indices:
                observation, reward, terminated, truncated, info = call(row)
                observations.append(observation)
                success = info.get("success", info.get("is_success", np.nan))
                signals += reward, info.get("dense_reward", reward), success, terminated, truncated
                if reported is not None and reported[row]:
                    infos[row, 0] = info_values(info)
                if masked:
                    mask = None if terminated else mask_of(self.envs[row], info)
                    self._masks[row] = encode_mask(actions, mask, 1)
                elif "action_mask" in info:
                    require_announced(info, actions)
            plain = [each if type(each) in _PLAIN else _number(each) for each in signals]
            numbers[indices] = np.array(plain, dtype=np.float32).reshape(-1, 5)
        if indices:
            try:
                self._observations[indices] = codec.encode_each(observations)
            except ConfigError as error:
                raise TrainingError(
                    f"The env's {doing} does not fit its observation_space. {error}"
                ) from None
        return Results(self._observations.copy(), self._masks.copy(), numbers, infos)

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()
