"""Objects that keep their constructor's arguments as plain data, from which a checkpoint rebuilds them."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from lightmeta.errors import CheckpointError, ConfigError
from lightmeta.settings.limits import check_model_sizes
from lightmeta.storage.trust import class_modules, is_recipe, is_trusted, require_trusted

Recipe = dict[str, Any]
Built = TypeVar("Built")

# Marks a value inside a setting whose type a checkpoint cannot hold: a path, or NumPy's.
TYPE = "lightmeta_type"


class _NotPlainError(Exception):
    pass


class Rebuildable:
    """Records the arguments that it was constructed with, so that a subclass has nothing to call."""

    _arguments: dict[str, Any]
    # Members whose override would be skipped in silence, and what to define instead.
    _replaced: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for old, new in cls._replaced.items():
            if old in vars(cls):
                raise ConfigError(f"{cls.__name__} defines {old}, which is never called. Use {new}.")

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
        check_model_sizes({name: arguments[name] for name in sorted(arguments.keys() & _our_arguments(cls))})
        instance.__dict__["_arguments"] = arguments
        return instance

    def recipe(self) -> Recipe:
        """The class and its arguments. Those that are not plain data are named under ``omitted``."""
        init_args, omitted = {}, []
        for name, value in self._arguments.items():
            try:
                init_args[name] = _plain(_bare(value))
            except _NotPlainError:
                omitted.append(name)
        return {"class_path": class_path(type(self)), "init_args": init_args, "omitted": omitted}


def _our_arguments(cls: type) -> set[str]:
    """A user's own argument may share a name with one of ours, and mean something else."""
    ours: list[Any] = [base for base in cls.__mro__ if base.__module__.startswith("lightmeta.")]
    return {name for base in ours for name in inspect.signature(base.__init__).parameters}


def _bare(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _plain(value: Any) -> Any:
    if isinstance(value, Rebuildable):
        return value.recipe()
    if isinstance(value, np.generic | np.ndarray):
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {TYPE: kind, "dtype": value.dtype.str, "value": _plain(value.tolist())}
    if isinstance(value, Path):
        return {TYPE: "path", "value": str(value)}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if isinstance(value, dict):
        return {_plain(_bare(key)): _plain(item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise _NotPlainError


def restored(value: Any, *, build: bool = False) -> Any:
    """Stored settings in the types that they were given in. With ``build``, recipes become objects."""
    if isinstance(value, list | tuple):
        return type(value)(restored(item, build=build) for item in value)
    if not isinstance(value, dict):
        return value
    if build and is_recipe(value):
        return rebuild(import_class(value["class_path"], Rebuildable), value)
    if TYPE not in value:
        return {key: restored(item, build=build) for key, item in value.items()}
    if value[TYPE] == "path":
        return Path(value["value"])
    array = np.array(value["value"], value["dtype"])
    return array if value[TYPE] == "array" else array[()]


def class_path(cls: type) -> str:
    """The shortest import path of a class. Ours get their public name, which outlives a move of files."""
    modules = cls.__module__.split(".")
    for depth in range(1, len(modules)):
        package = ".".join(modules[:depth])
        if getattr(sys.modules.get(package), cls.__qualname__, None) is cls:
            return f"{package}.{cls.__qualname__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def outside_modules(settings: Any) -> Iterator[str]:
    """The modules that the class paths in ``settings`` would bring into this program."""
    return (module for module in class_modules(settings) if not (_is_ours(module) or module in sys.modules))


def _is_ours(module: str) -> bool:
    # Importing lightmeta.__main__ would run a command.
    return module.partition(".")[0] == "lightmeta" and "._" not in module


def import_class(path: str, base: type[Built]) -> type[Built]:
    """The class at ``path``, which must derive from ``base``: a checkpoint can call nothing else.

    Its module must be ours, imported already, or trusted.
    """
    require_trusted(outside_modules({"class_path": path}))
    module, _, name = path.rpartition(".")
    try:
        found = importlib.import_module(module)
        # Looking a name up can import more, in a package that loads lazily.
        cls = getattr(found, name) if _is_ours(module) or is_trusted(module) else vars(found)[name]
    except (ImportError, AttributeError, KeyError, TypeError, ValueError) as error:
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
    stored = {name: value for name, value in recipe["init_args"].items() if name not in overrides}
    return cls(**restored(stored, build=True), **overrides)
