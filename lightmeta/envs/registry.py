"""From an env's name to its task family."""

import copy
import difflib
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import load_env_creator

from lightmeta.catalog import FAMILIES
from lightmeta.envs.batched import BatchedFamily
from lightmeta.envs.family import TaskFamily
from lightmeta.envs.group import crash_message
from lightmeta.envs.gym import GymFamily
from lightmeta.envs.parameters import Parameter, Parameterized, constructor_arguments
from lightmeta.errors import ConfigError, LightmetaError


def make_family(
    env: str,
    env_kwargs: Mapping[str, Any] | None = None,
    episode_steps: int | None = None,
    *,
    parameters: Mapping[str, Parameter] | None = None,
    workers: int = 0,
) -> TaskFamily:
    """The family for a built-in name, a Gymnasium id (``module:Env-v0`` too) or ``module:Class``.

    ``parameters`` are what tasks will set, and ``workers`` is ``TaskDataModule``'s setting.
    """
    kwargs = dict(env_kwargs or {})
    name = env.removeprefix("lightmeta/").removesuffix("-v0") if env.startswith("lightmeta/") else env
    try:
        creator: Any = _built_in_class(name) if name in FAMILIES else _named_class(env)
        if name in FAMILIES and episode_steps:
            kwargs["episode_steps"] = episode_steps
        if name in FAMILIES and issubclass(creator, TaskFamily):
            if workers:
                raise ConfigError(f"workers must be 0 for {name}, which is batched in torch.")
            return creator(**kwargs)
        if creator is None:
            registered = gymnasium.spec(env.rpartition(":")[2])
            creator = registered.entry_point
            creator = load_env_creator(creator) if isinstance(creator, str) else creator
            make = partial(
                gymnasium.make, registered, max_episode_steps=episode_steps, disable_env_checker=True
            )
        else:
            make = partial(creator)
        make = partial(_with_own_arguments, make, **kwargs)
        if parameters:
            make = partial(_parameterized, make, constructor_arguments(creator), parameters)
        return GymFamily(make, episode_steps, workers)
    except LightmetaError:
        raise
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ConfigError(_missing_dependency(env, error)) from None
    except Exception as error:
        if isinstance(error, gymnasium.error.Error) and env.rpartition(":")[2] not in gymnasium.registry:
            raise ConfigError(_unknown_env(env, error)) from None
        if isinstance(error, TypeError) and env_kwargs:
            cause = str(error).partition(" was raised from the environment creator")[0]
            raise ConfigError(f"env_kwargs {kwargs} do not fit {env}: {cause}") from None
        raise ConfigError(f"env {env} cannot be made. {crash_message(error)}") from error


def _with_own_arguments(make: Callable[..., gymnasium.Env], /, **kwargs: Any) -> gymnasium.Env:
    # Envs that shared a dict or a list would all run the task that was set last.
    return make(**copy.deepcopy(kwargs))


def _parameterized(
    make: Callable[..., gymnasium.Env], arguments: Any, parameters: Mapping[str, Parameter], **kwargs: Any
) -> gymnasium.Env:
    return Parameterized(partial(make, **kwargs), arguments, parameters)


def make_env(family: str, **kwargs: Any) -> gymnasium.Env:
    """Gymnasium's entry point for ``lightmeta/<family>-v0``."""
    cls = _built_in_class(family)
    if not issubclass(cls, BatchedFamily):
        return cast(gymnasium.Env, cls(**kwargs))
    render_mode = kwargs.pop("render_mode", None)
    return cls(**kwargs).single_env(render_mode)


def _built_in_class(name: str) -> type:
    try:
        return getattr(importlib.import_module(FAMILIES[name].module), name)
    except ImportError as error:
        raise ConfigError(_missing_dependency(name, error)) from None


def _named_class(env: str) -> type | None:
    module, colon, name = env.partition(":")
    if not colon:
        return None
    if module.endswith(".py"):
        raise ConfigError(f"env {env} must name a module, not a file: write {Path(module).stem}:{name}.")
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
    if getattr(error, "name", None) == "metaworld":
        return f"env {env} needs Meta-World. Install the metaworld extra: pip install metaworld"
    if getattr(error, "name", None) == "mujoco" or "mujoco is not installed" in str(error).lower():
        return f'env {env} needs MuJoCo. Install the mujoco extra: pip install "gymnasium[mujoco]"'
    return f"env {env!r} cannot be loaded: {error}"
