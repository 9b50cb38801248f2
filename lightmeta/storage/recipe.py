"""Objects that keep their constructor's arguments as plain data, from which a checkpoint rebuilds them."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from lightmeta.errors import CheckpointError, ConfigError
from lightmeta.settings import checks
from lightmeta.settings.limits import check_model_sizes
from lightmeta.storage.trust import class_modules, is_recipe, is_trusted, require_trusted

Recipe = dict[str, Any]
Built = TypeVar("Built")
Value = TypeVar("Value")

# Marks a value inside a setting whose type a checkpoint cannot hold: a path, or NumPy's.
TYPE = "lightmeta_type"


class _NotPlainError(Exception):
    pass


class Rebuildable:
    """Records its settings, so that a subclass has nothing to call.

    A recipe holds the arguments that were given, and also what defaults and rules made of the rest. So a
    later release can change those, and no stored agent changes with them.
    """

    _arguments: dict[str, Any]
    _resolved: dict[str, Any]
    # What a recipe gives to our constructors past a subclass's, which need not pass it on.
    _stored: dict[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _is_ours(cls.__module__) and "__init__" in vars(cls):
            cls.__init__ = _resolving(cls.__init__)  # type: ignore[method-assign]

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
        vars(instance).update(_arguments=arguments, _resolved={}, _stored={})
        return instance

    def _chosen(self, name: str, value: Value) -> Value:
        """``value``, noted as what a rule made of the setting ``name``, which was ``None`` or ``auto``."""
        self._resolved[name] = value
        return value

    def recipe(self) -> Recipe:
        """The class and its settings. Those that are not plain data are named under ``omitted``.

        Those that were left to its bases are under ``inherited``, since a subclass may fix or not take them.
        """
        taken = self._resolved.keys() & self._arguments.keys() if _is_ours(type(self).__module__) else set()
        init_args, omitted = {}, []
        for name, value in (self._arguments | {name: self._resolved[name] for name in sorted(taken)}).items():
            try:
                init_args[name] = _plain(_bare(value))
            except _NotPlainError:
                omitted.append(name)
        recipe = {"class_path": class_path(type(self)), "init_args": init_args, "omitted": omitted}
        inherited = {name: _plain(value) for name, value in self._resolved.items() if name not in taken}
        return recipe | {"inherited": inherited} if inherited else recipe


def _resolving(constructor: Callable[..., None]) -> Callable[..., None]:
    """One of our constructors, which notes the defaults that it uses, or uses the stored ones."""

    @wraps(constructor)
    def construct(self: Any, *args: Any, **given: Any) -> None:
        resolved, stored = vars(self)["_resolved"], vars(self)["_stored"]
        for name, default in (constructor.__kwdefaults__ or {}).items():
            if name in stored and is_open(given.get(name)):
                resolved[name] = given[name] = stored[name]
            elif name not in given:
                resolved.setdefault(name, default)
        constructor(self, *args, **given)

    return construct


def is_open(setting: Any) -> bool:
    return setting is None or (isinstance(setting, str) and setting == "auto")


def settings_in(recipe: Recipe) -> dict[str, Any]:
    """Each setting as it took effect."""
    inherited = recipe.get("inherited", {})
    return inherited | {
        name: value
        for name, value in recipe["init_args"].items()
        if not (is_open(value) and name in inherited)
    }


def construct_again(built: Rebuildable, stored: dict[str, Any], **arguments: Any) -> None:
    """Run its constructor with other ``arguments``, and with ``stored`` settings in the place of its own."""
    given, stored, state = arguments_of(built), restored(stored, build=True), vars(built)
    given |= arguments | {name: value for name, value in stored.items() if not is_open(given.get(name))}
    # A default that a recipe has replaced must not come back as if it were given.
    replaced = {name for name, value in state["_stored"].items() if state["_resolved"].get(name) is value}
    replaced &= our_defaults(type(built)).keys()
    state["_stored"] = state["_stored"] | stored
    type(built).__init__(built, **{name: value for name, value in given.items() if name not in replaced})


def arguments_of(built: Rebuildable) -> dict[str, Any]:
    """What it was constructed with."""
    return vars(built)["_arguments"]


def refuse_unused(built: Rebuildable, reason: str, *names: str) -> None:
    """Refuse those of these settings that its caller has changed, since they would have no effect."""
    given, defaults = arguments_of(built), our_defaults(type(built))
    checks.unused(
        reason,
        **{name: given[name] != defaults[name] for name in names if name in given and name in defaults},
    )


def our_defaults(cls: type) -> dict[str, Any]:
    """Those of its settings that no class of the user's declares."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        declared = inspect.signature(vars(base).get("__init__", object.__init__)).parameters
        found = {name: default for name, default in found.items() if name not in declared}
        found |= {name: each.default for name, each in declared.items() if _is_ours(base.__module__)}
    return found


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
    given, inherited = (
        restored({name: value for name, value in part.items() if name not in overrides}, build=True)
        for part in (recipe["init_args"], recipe.get("inherited", {}))
    )
    with checks.tolerating(lambda name: name not in overrides):
        built: Any = cls.__new__(cls, **given, **overrides)
        vars(built)["_stored"] = inherited
        built.__init__(**given, **overrides)
    return built
