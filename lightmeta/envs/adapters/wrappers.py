"""``data.wrappers``, and the names by which settings refer to code."""

import copy
import dataclasses
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium import wrappers as stock
from gymnasium.envs.registration import EnvSpec

from lightmeta.envs.adapters.group import attribute, crash_message
from lightmeta.envs.family import Maker
from lightmeta.errors import ConfigError

Wrapping = tuple[Callable[..., Any], dict[str, Any]]

# Each copy of the env would keep statistics of its own, and no checkpoint would hold them.
STATEFUL = {
    (stock.NormalizeObservation, stock.vector.NormalizeObservation): ("obs_rms", "normalize_observations"),
    (stock.NormalizeReward, stock.vector.NormalizeReward): ("return_rms", "normalize_returns"),
}


@contextmanager
def refusing(message: str) -> Iterator[None]:
    """Turn what the user's code raises into a ConfigError that begins with ``message``."""
    try:
        yield
    except Exception as error:
        raise ConfigError(f"{message} {crash_message(error)}") from error


_working_folders: set[str] = set()


def search_working_folder() -> None:
    """Let settings name the modules in it. It comes after installed ones, and before earlier folders."""
    if (folder := str(Path.cwd())) not in sys.path:
        _working_folders.add(folder)
        sys.path.append(folder)
    sys.path.sort(key=lambda entry: (entry in _working_folders, entry in _working_folders - {folder}))


def import_named(name: str, setting: str) -> Any:
    """What ``module:name`` refers to, or ``None`` if there is no such thing. The working folder counts."""
    module, _, member = name.partition(":")
    if module.endswith(".py"):
        raise ConfigError(
            f"{setting} {name} must name a module, not a file: write {Path(module).stem}:{member}."
        )
    search_working_folder()
    # Apart, so that a module's own fault is not taken for a missing name.
    importlib.import_module(module)
    with suppress(AttributeError, ValueError):
        return pkgutil.resolve_name(name)


def named_code(source: Any, setting: str) -> tuple[Callable[..., Any], str]:
    """The class or the function that a ``setting`` gives or names, and its name."""
    if callable(source):
        return source, getattr(source, "__name__", type(source).__name__)
    if not (isinstance(source, str) and ":" in source):
        raise ConfigError(f"{setting} must be a class or a function, as module:Name, but is {source!r}.")
    try:
        code = import_named(source, setting)
    except ConfigError:
        raise
    except Exception as error:
        cause = error if isinstance(error, ImportError) else crash_message(error)
        raise ConfigError(f"{setting} has {source}, which cannot be loaded: {cause}") from None
    if code is not None and not callable(code):
        raise ConfigError(f"{setting} has {source}, which is an object. Name its class, or a function.")
    if code is None:
        raise ConfigError(f"{setting} has {source}, but that module has no such class or function.")
    return code, source


def read_wrappers(entries: Sequence[Any]) -> list[Wrapping]:
    """Each wrapper and its arguments."""
    if not isinstance(entries, list | tuple):
        raise ConfigError(f"wrappers must be a list, but is {entries!r}.")
    return [_read(entry) for entry in entries]


def _read(entry: Any) -> Wrapping:
    has_arguments = isinstance(entry, Mapping) and len(entry) == 1
    name, arguments = next(iter(entry.items())) if has_arguments else (entry, {})
    names_code = callable(name) or (isinstance(name, str) and ":" in name)
    if not (names_code and isinstance(arguments or {}, Mapping)):
        form = 'module:Class or {"module:Class": {argument: value}}'
        raise ConfigError(f"wrappers has {entry!r}, but takes {form}.")
    return named_code(name, "wrappers")[0], dict(arguments or {})


def make_wrapped(
    make: Maker, wrappers: list[Wrapping], kind: type, limit: int | None, /, **kwargs: Any
) -> Any:
    """A new env of this ``kind``, inside ``wrappers``. ``limit`` is ``data.episode_steps``."""
    # Envs that shared a dict or a list would all run the task that was set last.
    env = make(**copy.deepcopy(kwargs))
    expected = "gymnasium.Env" if kind is gymnasium.Env else "gymnasium.vector.VectorEnv"
    if not isinstance(env, kind):
        raise ConfigError(
            f"env must give a {expected}, but gave a {type(env).__name__}. A vector env, and only that, "
            "takes an argument num_envs."
        )
    if (
        wrappers
        and kind is gymnasium.Env
        and isinstance(env, gymnasium.Env)
        and not attribute(env, "_max_episode_steps")
    ):
        # Without a TimeLimit, wrappers such as TimeAwareObservation look for the limit here.
        spec, limit = env.unwrapped.spec or EnvSpec("Unregistered"), limit or attribute(env, "episode_steps")
        env.unwrapped.spec = dataclasses.replace(spec, max_episode_steps=limit or spec.max_episode_steps)
    for wrapper, arguments in wrappers:
        name = getattr(wrapper, "__name__", wrapper)
        with refusing(f"wrappers has {name}, which cannot wrap the env."):
            env = wrapper(env, **copy.deepcopy(arguments))
        if not isinstance(env, kind):
            raise ConfigError(f"wrappers has {name}, which gave a {type(env).__name__}, not a {expected}.")
    _require_stateless(env)
    return env


def _require_stateless(env: Any) -> None:
    for classes, (statistics, setting) in STATEFUL.items():
        # Another process's wrappers show only by their attributes.
        is_remote = isinstance(env, gymnasium.vector.AsyncVectorEnv) and all(
            all(env.call("has_wrapper_attr", name)) for name in (statistics, "update_running_mean")
        )
        if (isinstance(env, classes) and getattr(env, "update_running_mean", True)) or (
            is_remote and any(env.call("update_running_mean"))
        ):
            raise ConfigError(
                f"env is wrapped in {classes[0].__name__}, whose running statistics no checkpoint would "
                f"hold. Remove it, and set model.{setting} to true."
            )
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        _require_stateless(env.env)
    elif isinstance(env, gymnasium.vector.SyncVectorEnv):
        _require_stateless(env.envs[0])
