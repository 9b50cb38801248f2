"""Tasks that set an env's constructor arguments or attributes."""

import copy
import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from lightmeta.envs.adapters.physics import refresh
from lightmeta.envs.adapters.transplant import transplant
from lightmeta.envs.family import Maker
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError

# No double underscores: a path can come from a checkpoint, and must not lead out of the env.
PATH = re.compile(r"(?!.*__)\w+(\.\w+|\[\s*-?\d+(\s*,\s*-?\d+)*\s*\])*")
Arguments = Mapping[str, inspect.Parameter]


class Parameter(NamedTuple):
    """Something that tasks set: one value that it takes, and whether values multiply the env's own."""

    example: Any
    scales: bool = False


def constructor_arguments(creator: Maker) -> Arguments:
    """The keyword arguments of an env's class or factory, with those that it hands to its bases."""
    functions = [vars(base).get("__init__") for base in creator.__mro__] if inspect.isclass(creator) else []
    found: dict[str, inspect.Parameter] = {}
    for function in [each for each in functions if each] or [creator]:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        # What a base requires, the subclass supplies.
        own = {p.name: p for p in named if p.name != "self" and not (found and p.default is p.empty)}
        found = own | found
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return found


class Parameterized(gymnasium.Wrapper):
    """Gives an env ``sample_task`` and ``set_task`` for ``parameters``, beside any tasks of its own.

    A name is a key of the env's own tasks, else a constructor argument, else an attribute. For an argument
    the env is made anew, so that whatever the constructor derives from it follows. The same goes for an
    attribute that the constructor reads, which then gets the task's value.

    Args:
        make: Creates the env from keyword arguments.
        arguments: Its constructor's arguments.
        **kwargs: Given to ``make`` every time.
    """

    def __init__(
        self, make: Maker, arguments: Arguments, parameters: Mapping[str, Parameter], **kwargs: Any
    ) -> None:
        self.make, self.parameters = partial(make, **kwargs), parameters
        required = [name for name, each in arguments.items() if each.default is each.empty]
        self._required = self._given = {n: parameters[n].example for n in required if n in parameters}
        super().__init__(self.make(**self._required))
        self._has_tasks = self.env.has_wrapper_attr("set_task")
        own = self.sample_task(np.random.default_rng(0))
        if not isinstance(own, Mapping):
            raise ConfigError(f"vary and named tasks need an env whose own tasks are dicts, not {own!r}.")
        others = [name for name in parameters if name not in own]
        self._arguments = [name for name in others if name in arguments and not parameters[name].scales]
        self._own = set(own)
        self._attributes = [name for name in others if name not in self._arguments]
        self._defaults = self._read_attributes([*own, *arguments])
        given = {name: each.default for name, each in arguments.items()} | kwargs | self._defaults
        self.own_values = {name: given.get(name) for name in parameters}
        self._pinned: dict[str, Any] = {}
        self._patched = False
        self._derived_from = self._read_by_constructor()

    def _read_by_constructor(self) -> set[str]:
        plain = filter(str.isidentifier, self._attributes)
        names = {name for name in plain if _locate(self.env, name).owner is self.unwrapped}
        read: set[str] = set()

        def note(name: str, value: Any) -> Any:
            read.add(name)
            return value

        if names:
            with _intercepting(type(self.unwrapped), names, note):
                self._remake(self._given)
        return read

    def _read_attributes(self, known: Collection[str] = ()) -> dict[str, Any]:
        return {name: copy.deepcopy(_locate(self.env, name, known).get()) for name in self._attributes}

    def require_settable(self) -> None:
        """Refuse an attribute that cannot be set, or that setting would change in other envs too."""
        if not self._attributes:
            return
        earlier = {name: (place := _locate(self.env, name), place.get()) for name in self._attributes}
        self._remake(self._given)
        self._defaults = self._read_attributes()
        for name, default in self._defaults.items():
            ours, (theirs, value) = _locate(self.env, name), earlier[name]
            if ours.owner is theirs.owner or (isinstance(default, np.ndarray) and ours.get() is value):
                raise ConfigError(
                    f"{name} is shared by all copies of the env, as a class attribute or a default "
                    "argument is. Create it inside the constructor."
                )
            try:
                ours.set(default)
            except (AttributeError, TypeError, ValueError) as error:
                raise ConfigError(f"{name} cannot be set: {error}.") from None

    def sample_task(self, rng: np.random.Generator) -> Task:
        return self.env.get_wrapper_attr("sample_task")(rng) if self._has_tasks else {}

    def set_task(self, task: Task) -> None:
        """Apply ``task``. A parameter that it leaves out goes back to the env's own value."""
        given, pinned = self._construction(task)
        if self._patched or given != self._given or pinned != self._pinned:
            with self._pinning(pinned):
                self._remake(given)
            self._pinned, self._patched, self._defaults = pinned, False, self._read_attributes()
        self._set_attributes(task)

    def change_task(self, task: Task) -> None:
        """The same in the middle of an episode, whose state an env that is made anew would lose."""
        given, pinned = self._construction(task)
        if given != self._given or pinned != self._pinned:
            with self._pinning(self._pinned):
                old = self.make(**self._given)
            with closing(old):
                with self._pinning(pinned):
                    new = self.make(**given)
                with closing(new):
                    for layers in zip(*map(_layers, (self.env, old, new)), strict=True):
                        transplant(*layers)
                    self._defaults = {
                        name: copy.deepcopy(_locate(new, name).get()) for name in self._defaults
                    }
            # What could not be moved is still as it was first made, so the next trial makes the env anew.
            self._given, self._pinned, self._patched = given, pinned, True
        self._set_attributes(task)

    def _construction(self, task: Task) -> tuple[dict[str, Any], dict[str, Any]]:
        """The constructor's arguments in ``task``, and the attributes that it reads."""
        given = self._required | {name: task[name] for name in self._arguments if name in task}
        return given, {name: np.asarray(task[name]).tolist() for name in self._derived_from & task.keys()}

    def _pinning(self, pinned: dict[str, Any]) -> AbstractContextManager[None]:
        in_task = partial(self._in_task, pinned)
        return _intercepting(type(self.unwrapped), pinned, in_task) if pinned else nullcontext()

    def _set_attributes(self, task: Task) -> None:
        # All are restored first, because one name can be an entry of another, or be set by the env's task.
        for name, default in self._defaults.items():
            _locate(self.env, name).set(default)
        if self._has_tasks:
            self.env.get_wrapper_attr("set_task")({name: task[name] for name in self._own})
        own = self._read_attributes()
        for name in sorted(own.keys() & task.keys()):
            scales = self.parameters[name].scales
            _locate(self.env, name).set(np.multiply(own[name], task[name]) if scales else task[name])
        self._refresh(task)

    def _in_task(self, pinned: dict[str, Any], name: str, own: Any) -> Any:
        value = np.multiply(own, pinned[name]) if self.parameters[name].scales else pinned[name]
        return np.broadcast_to(value, own.shape).astype(own.dtype) if isinstance(own, np.ndarray) else value

    def _refresh(self, task: Task) -> None:
        """Let every simulator on the way to an attribute follow it."""
        wanted = self._read_attributes()
        changed: dict[int, tuple[Any, list[str]]] = {}
        for name in self._attributes:
            for owner, key in _route(self.env, name):
                changed.setdefault(id(owner), (owner, []))[1].append(str(key))
        # An attribute can also be a view of one of the model's arrays.
        model = getattr(self.unwrapped, "model", None)
        if any(isinstance(value, np.ndarray) for value in wanted.values()):
            changed.setdefault(id(model), (model, []))
        for simulator, keys in changed.values():
            refresh(simulator, keys)
        for name in wanted.keys() & task.keys():
            real = isinstance(wanted[name], np.ndarray | np.floating) and wanted[name].dtype.kind == "f"
            if real and not np.array_equal(wanted[name], _locate(self.env, name).get(), equal_nan=True):
                raise ConfigError(f"{name} cannot be set: the simulator derives it from other numbers.")

    def _remake(self, given: dict[str, Any]) -> None:
        spaces = self.action_space, self.observation_space.shape
        # First, because a rig or a licence may allow only one copy.
        self.env.close()
        self.env, self._given = self.make(**given), given
        if (self.env.action_space, self.env.observation_space.shape) != spaces:
            raise ConfigError("It changes the env's spaces, which must be the same in every task.")


@contextmanager
def _intercepting(cls: Any, names: Collection[str], replace: Callable[[str, Any], Any]) -> Iterator[None]:
    """Inside, reading one of these attributes on an instance of ``cls`` gives ``replace(name, value)``."""
    read, own = cls.__getattribute__, vars(cls).get("__getattribute__")
    cls.__getattribute__ = lambda env, key: replace(key, read(env, key)) if key in names else read(env, key)
    try:
        yield
    finally:
        del cls.__getattribute__
        if own:
            cls.__getattribute__ = own


class _Place(NamedTuple):
    """An attribute of ``owner``, or an entry if ``key`` is an index or ``owner`` a dict."""

    owner: Any
    key: Any

    @property
    def is_entry(self) -> bool:
        return not isinstance(self.key, str) or isinstance(self.owner, Mapping)

    def get(self) -> Any:
        return self.owner[self.key] if self.is_entry else getattr(self.owner, self.key)

    def set(self, value: Any) -> None:
        if isinstance(current := self.get(), np.ndarray):
            if current.dtype.kind in "iub" and np.any(np.mod(value, 1)):
                raise ConfigError(f"{self.key} is an array of whole numbers, which cannot hold {value}.")
            # In place, because a simulator's arrays are views of its own memory.
            current[...] = value
        elif self.is_entry:
            self.owner[self.key] = copy.deepcopy(value)
        else:
            setattr(self.owner, self.key, copy.deepcopy(value))


def _layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    return [*_layers(env.env), env] if isinstance(env, gymnasium.Wrapper) else [env]


def _locate(env: gymnasium.Env, path: str, known: Collection[str] = ()) -> _Place:
    """Where ``path`` leads."""
    return _route(env, path, known)[-1]


def _route(env: gymnasium.Env, path: str, known: Collection[str] = ()) -> list[_Place]:
    """Each place along ``path``, from the innermost layer that has its first name."""
    if not PATH.fullmatch(path):
        raise ConfigError(f"{path} is not a parameter's name. Names look like g or model.opt.gravity[2].")
    keys: list[Any] = []
    for name, index in re.findall(r"(\w+)|\[(.+?)\]", path):
        numbers = tuple(map(int, index.split(","))) if index else ()
        keys.append(name or (numbers if len(numbers) > 1 else numbers[0]))
    value = next((layer for layer in _layers(env) if hasattr(layer, keys[0])), env.unwrapped)
    places = []
    for key in keys:
        places.append(place := _Place(value, key))
        try:
            value = place.get()
        except (AttributeError, LookupError, TypeError) as error:
            names = [*known, *(place.owner if isinstance(place.owner, Mapping) else dir(place.owner))]
            close = difflib.get_close_matches(str(key), list(map(str, names)), n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            cause = f"it has no constructor argument, attribute or task key {key}"
            raise ConfigError(
                f"{path} is not a parameter of the env: {cause if isinstance(key, str) else error}.{hint}"
            ) from None
        if callable(value) or inspect.ismodule(value):
            raise ConfigError(f"{path} is not a parameter of the env: {key} is code, not a value.")
    return places
