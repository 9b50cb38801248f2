"""From an env's name to its task family."""

import difflib
import importlib
import inspect
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import gymnasium

from lightmeta.catalog import FAMILIES
from lightmeta.envs.batched import BatchedFamily, SingleEnv
from lightmeta.envs.family import TaskFamily
from lightmeta.envs.gym import GymFamily
from lightmeta.errors import ConfigError


def make_family(
    env: str, env_kwargs: Mapping[str, Any] | None = None, episode_steps: int | None = None
) -> TaskFamily:
    """The family for a built-in name, a Gymnasium id (``module:Env-v0`` too) or ``module:Class``."""
    kwargs = dict(env_kwargs or {})
    name = env.removeprefix("lightmeta/").removesuffix("-v0") if env.startswith("lightmeta/") else env
    try:
        if name in FAMILIES:
            limit = {"episode_steps": episode_steps} if episode_steps else {}
            make = partial(_built_in_class(name), **{**kwargs, **limit})
            return make() if issubclass(make.func, TaskFamily) else GymFamily(make)  # type: ignore[arg-type]
        if (cls := _named_class(env)) is not None:
            return GymFamily(partial(cls, **kwargs), episode_steps)
        make = partial(
            gymnasium.make, env, max_episode_steps=episode_steps, disable_env_checker=True, **kwargs
        )
        return GymFamily(make)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise ConfigError(_unknown_env(env, error)) from None
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(_missing_dependency(env, error)) from None
    except gymnasium.error.Error as error:
        raise ConfigError(f"env {env!r} cannot be made: {error}") from None
    except TypeError as error:
        if not kwargs:
            raise
        cause = str(error).partition(" was raised from the environment creator")[0]
        raise ConfigError(f"env_kwargs {kwargs} do not fit {env}: {cause}") from None


def make_env(family: str, **kwargs: Any) -> gymnasium.Env:
    """Gymnasium's entry point for ``lightmeta/<family>-v0``."""
    cls = _built_in_class(family)
    if not issubclass(cls, BatchedFamily):
        return cast(gymnasium.Env, cls(**kwargs))
    if kwargs.pop("render_mode", None) is not None:
        raise ConfigError(f"{family} does not render.")
    return SingleEnv(cls(**kwargs))


def _built_in_class(name: str) -> type:
    try:
        return getattr(importlib.import_module(FAMILIES[name].module), name)
    except ImportError as error:
        raise ConfigError(_missing_dependency(name, error)) from None


def _named_class(env: str) -> type | None:
    module, colon, name = env.partition(":")
    if not colon:
        return None
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    found = getattr(importlib.import_module(module), name, None)
    # Only an env, because the name can come from a checkpoint, which must not get to call anything else.
    if found is not None and not (inspect.isclass(found) and issubclass(found, gymnasium.Env)):
        raise ConfigError(f"env {env} is not a subclass of gymnasium.Env.")
    return found


def _unknown_env(env: str, error: Exception) -> str:
    names = [*FAMILIES, *(name for name in gymnasium.registry if not name.startswith("lightmeta/"))]
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(env.lower(), by_lower_case, n=1)
    hint = f"Did you mean {by_lower_case[close[0]]}? " if close else ""
    if isinstance(error, gymnasium.error.DeprecatedEnv):
        hint = f"{error} "
    return (
        f"Unknown env {env!r}. {hint}It can be a built-in family (see `lightmeta list`), "
        "a Gymnasium id, or module:Class."
    )


def _missing_dependency(env: str, error: Exception) -> str:
    if getattr(error, "name", None) == "mujoco" or "mujoco is not installed" in str(error).lower():
        return f'env {env} needs MuJoCo. Install the mujoco extra: pip install "gymnasium[mujoco]"'
    return f"env {env!r} cannot be loaded: {error}"
