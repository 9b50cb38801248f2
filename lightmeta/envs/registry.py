"""From an env's name to its task family."""

import difflib
import importlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from lightmeta.catalog import FAMILIES
from lightmeta.envs.adapters.fields import Hide
from lightmeta.envs.adapters.group import crash_message
from lightmeta.envs.adapters.gym import GymFamily
from lightmeta.envs.adapters.hiding import HidingFamily
from lightmeta.envs.adapters.parameters import Parameter, Parameterized, constructor_arguments
from lightmeta.envs.adapters.vector import VectorFamily
from lightmeta.envs.adapters.wrappers import import_named, make_wrapped, read_wrappers
from lightmeta.envs.batched import BatchedFamily
from lightmeta.envs.family import Maker, TaskFamily
from lightmeta.errors import ConfigError, LightmetaError


def make_family(
    env: str | Maker,
    env_kwargs: Mapping[str, Any] | None = None,
    episode_steps: int | None = None,
    *,
    wrappers: Sequence[Any] = (),
    hide: Hide = (),
    parameters: Mapping[str, Parameter] | None = None,
    num_envs: int = 1,
    workers: int = 0,
) -> TaskFamily:
    """The family for ``TaskDataModule``'s settings of these names. ``parameters`` are what tasks will set."""
    kwargs, wrapping = dict(env_kwargs or {}), read_wrappers(wrappers)
    label = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    try:
        creator, make = _creator(env, episode_steps)
        if wrapping and _derives(creator, BatchedFamily):
            make = partial(_single_env, make)
        elif _derives(creator, TaskFamily):
            _require_no_workers(label, workers)
            if wrapping:
                raise ConfigError(f"wrappers need a Gymnasium env, but {label} is a TaskFamily.")
            family = make(**kwargs)
            family.episode_steps = episode_steps or family.episode_steps
            return HidingFamily(family, hide) if hide else family
        arguments = constructor_arguments(creator)
        if _derives(creator, VectorEnv) or ("num_envs" in arguments and not _derives(creator, gymnasium.Env)):
            _require_no_workers(label, workers)
            if "num_envs" in kwargs:
                raise ConfigError("env_kwargs must not hold num_envs. Set data.num_envs.")
            make = partial(make_wrapped, make, wrapping, VectorEnv, episode_steps, **kwargs)
            return VectorFamily(make, episode_steps, num_envs, hide)
        make = partial(make_wrapped, make, wrapping, gymnasium.Env, episode_steps, **kwargs)
        if parameters:
            make = partial(Parameterized, make, arguments, parameters)
        return GymFamily(make, episode_steps, workers, num_envs, hide)
    except LightmetaError:
        raise
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(_missing_dependency(label, error)) from None
    except (Exception, SystemExit) as error:
        unknown = isinstance(env, str) and env.rpartition(":")[2] not in gymnasium.registry
        if isinstance(error, gymnasium.error.Error) and unknown:
            raise ConfigError(_unknown_env(label, error)) from None
        if isinstance(error, TypeError) and env_kwargs:
            cause = str(error).partition(" was raised from the environment creator")[0]
            raise ConfigError(f"env_kwargs {kwargs} do not fit {label}: {cause}") from None
        raise ConfigError(f"env {label} cannot be made. {crash_message(error)}") from error


def _creator(env: Any, episode_steps: int | None) -> tuple[Any, Maker]:
    """The class or function that ``env`` refers to, and what calls it."""
    if isinstance(env, str):
        name = env.removeprefix("lightmeta/").removesuffix("-v0") if env.startswith("lightmeta/") else env
        if name in FAMILIES:
            cls = _built_in_class(name)
            return cls, partial(cls, episode_steps=episode_steps) if episode_steps else cls
        found = import_named(env, "env") if ":" in env else None
        if found is None or inspect.ismodule(found):
            registered = gymnasium.spec(env.rpartition(":")[2])
            creator, make = registered.entry_point, partial(gymnasium.make, registered)
            make = partial(make, max_episode_steps=episode_steps, disable_env_checker=True)
            return load_env_creator(creator) if isinstance(creator, str) else creator, make
        env = found
    if not callable(env):
        raise ConfigError(
            f"env must be a name, or a class or function that makes an env, but is a {type(env).__name__}."
        )
    return env, env


def name_of(creator: Any) -> str | None:
    """``module:name``, for a class or a function that another process could import."""
    module, name = getattr(creator, "__module__", "__main__"), getattr(creator, "__qualname__", "")
    importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is creator
    return f"{module}:{name}" if importable else None


def _derives(creator: Any, base: type) -> bool:
    cls = creator.func if isinstance(creator, partial) else creator
    return inspect.isclass(cls) and issubclass(cls, base)


def _require_no_workers(label: str, workers: int) -> None:
    if workers:
        raise ConfigError(f"workers must be 0 for {label}, which is batched in torch or by itself.")


def _single_env(make: Maker, render_mode: str | None = None, **kwargs: Any) -> gymnasium.Env:
    return make(**kwargs).single_env(render_mode)


def make_env(family: str, **kwargs: Any) -> gymnasium.Env:
    """Gymnasium's entry point for ``lightmeta/<family>-v0``."""
    cls = _built_in_class(family)
    return _single_env(cls, **kwargs) if issubclass(cls, BatchedFamily) else cls(**kwargs)


def _built_in_class(name: str) -> Any:
    try:
        return getattr(importlib.import_module(FAMILIES[name].module), name)
    except ImportError as error:
        raise ConfigError(_missing_dependency(name, error)) from None


def _unknown_env(env: str, error: BaseException) -> str:
    names = [*FAMILIES, *(name for name in gymnasium.registry if not name.startswith("lightmeta/"))]
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(env.lower(), by_lower_case, n=1)
    hint = f"Did you mean {by_lower_case[close[0]]}? " if close else ""
    if isinstance(error, gymnasium.error.DeprecatedEnv):
        hint = f"{error} "
    return (
        f"Unknown env {env!r}. {hint}It can be a built-in family (see `lightmeta list`), "
        "a Gymnasium id, module:Class or module:function."
    )


def _missing_dependency(env: str, error: Exception) -> str:
    if getattr(error, "name", None) == "metaworld":
        return (
            f"env {env} needs Meta-World, which pins an older MuJoCo. Install the metaworld extra in a fresh "
            "environment, or first run: pip uninstall mujoco mujoco-core mujoco-studio mujoco-studio-wasm"
        )
    if getattr(error, "name", None) == "mujoco" or "mujoco is not installed" in str(error).lower():
        return f'env {env} needs MuJoCo. Install the mujoco extra: pip install "gymnasium[mujoco]"'
    return f"env {env!r} cannot be loaded: {error}"
