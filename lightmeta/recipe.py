"""Objects that keep their constructor's arguments as plain data, from which a checkpoint rebuilds them."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from lightmeta.errors import CheckpointError, ConfigError

Recipe = dict[str, Any]
Built = TypeVar("Built")


class _NotPlainError(Exception):
    pass


class Rebuildable:
    """Records the arguments that it was constructed with, so that a subclass has nothing to call."""

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        signature = inspect.signature(cls.__init__)
        bound = signature.bind_partial(None, *args, **kwargs)
        bound.apply_defaults()
        arguments = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                arguments.update(value)
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                arguments[name] = value
        instance.__dict__["_arguments"] = arguments
        return instance

    def recipe(self) -> Recipe:
        """The class and its arguments. Those that are not plain data are named under ``omitted``."""
        init_args, omitted = {}, []
        for name, value in self._arguments.items():
            try:
                init_args[name] = _plain(value)
            except _NotPlainError:
                omitted.append(name)
        return {"class_path": class_path(type(self)), "init_args": init_args, "omitted": omitted}


def _plain(value: Any) -> Any:
    if isinstance(value, Rebuildable):
        return value.recipe()
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise _NotPlainError


def class_path(cls: type) -> str:
    """The shortest import path of a class. Ours get their public name, which outlives a move of files."""
    modules = cls.__module__.split(".")
    for depth in range(1, len(modules)):
        package = ".".join(modules[:depth])
        if getattr(sys.modules.get(package), cls.__qualname__, None) is cls:
            return f"{package}.{cls.__qualname__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def import_class(path: str, base: type[Built]) -> type[Built]:
    """Import the class at ``path``, which must derive from ``base``: a checkpoint can call nothing else."""
    module, _, name = path.rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise CheckpointError(
            f"It needs the class {path}, which cannot be imported ({error}). "
            "Make its module importable, or call load_from_checkpoint on the class itself."
        ) from None
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise CheckpointError(f"It names {path}, which is not a {base.__name__}.")
    return cls


def rebuild(cls: type[Built], recipe: Recipe, **overrides: Any) -> Built:
    """Construct ``cls`` from a recipe. ``overrides`` replace arguments, and supply the omitted ones."""
    if missing := [name for name in recipe["omitted"] if name not in overrides]:
        raise ConfigError(
            f"{cls.__name__} was given {', '.join(missing)}, which a checkpoint cannot store. "
            f"Pass it again: {cls.__name__}.load_from_checkpoint(path, {missing[0]}=...)."
        )
    stored = {name: _built(value) for name, value in recipe["init_args"].items() if name not in overrides}
    return cls(**stored, **overrides)


def _built(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"class_path", "init_args", "omitted"}:
        return rebuild(import_class(value["class_path"], Rebuildable), value)
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_built(item) for item in value]
    return value
