"""Parsing layers with jsonargparse, and turning its errors into one short message."""

import copy
import difflib
import inspect
import re
import warnings
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightmeta import agents, callbacks, internals, nn, planners, replay
from lightmeta.catalog import METHODS
from lightmeta.errors import CheckpointError, ConfigError
from lightmeta.methods import Method
from lightmeta.runs.configs.files import OTHER_BASE, as_yaml, read_settings
from lightmeta.runs.configs.free_form import with_held
from lightmeta.runs.configs.layers import Layer, source_of
from lightmeta.settings.comparing import Settings
from lightmeta.spec import Spec
from lightmeta.storage.earlier_default import REMOVED
from lightmeta.storage.files import local_path
from lightmeta.storage.migrations import MOVED
from lightmeta.storage.recipe import import_class, our_defaults

TRAINER_DEFAULTS = {"devices": 1, "inference_mode": False, "num_sanity_val_steps": 0}
TRAINER_DEFAULTS |= {"enable_model_summary": False, "log_every_n_steps": 1}
# The lines of jsonargparse's messages that tell a user nothing.
_NOISE = r"Parser key|Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'None"
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list",
    "collections.abc.Sequence": "a list in brackets, as in [64, 64]",
    "dict": "a mapping",
    "NoneType": "null",
}


class Parser(LightningArgumentParser):
    """Hands the free-form data settings to the DataModule, and to a dump, exactly as they were read."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.held: dict[str, Any] = {}

    def instantiate(self, namespace: Namespace, *args: Any, **kwargs: Any) -> Namespace:
        def build(cls: type, /, *positional: Any, **settings: Any) -> Any:
            return cls(*positional, **with_held(settings, copy.deepcopy(self.held)))

        kwargs["instantiators"] = [(build, LightningDataModule, True), (_build_method, Method, True)]
        return super().instantiate(namespace, *args, **kwargs)

    def settings(self, namespace: Namespace, *args: Any, **kwargs: Any) -> Settings:
        """The latest ``parse``'s ``namespace`` as plain data."""
        text = super().dump(namespace, *args, **kwargs or {"skip_unset": False})
        settings = read_settings(text, "The resolved config")
        data = settings.get("data", {}).get("init_args", settings.get("data", {}))
        data |= with_held(data, self.held)
        return settings

    def dump(self, namespace: Namespace, *args: Any, **kwargs: Any) -> str:
        return as_yaml(self.settings(namespace, *args, **kwargs))


def _build_method(cls: type, /, **settings: Any) -> Any:
    """Without its source, as at Python's prompt, the parser offers a class the settings that it fixes too."""
    try:
        inspect.getsource(vars(cls).get("__init__", Method.__init__))
    except OSError:
        defaults = our_defaults(cls)
        settings = {name: value for name, value in settings.items() if value != defaults.get(name, ...)}
    return cls(**settings)


def make_parser(command: str, description: str, *, trainer: bool = True) -> Parser:
    """A parser with the options that every command shares."""
    # The spec is one linked value, not a group of options. And env_kwargs stay plain data.
    set_parsing_settings(subclasses_enabled=[Spec], instantiate_subclass_spec_in_any=False)
    prog = f"lightmeta {command}"
    parser = Parser(prog=prog, description=description, exit_on_error=False, allow_abbrev=False)
    meaning = "A YAML file or a shipped config. Repeatable."
    parser.add_argument("-c", "--config", action="config", help=meaning)
    if trainer:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    return parser


def parse(parser: Parser, layers: Sequence[Layer]) -> Namespace:
    """The merged settings. An error names the layer that brought it."""
    try:
        config = _merged(parser, layers)
    except ArgumentError as error:
        message = str(error)
    else:
        with blaming(layers):
            for key in filter(config.get, ("out", "video", "trainer.default_root_dir")):
                local_path(config[key], key.rpartition(".")[2])
            _refuse_other_bases(config, layers)
            _refuse_nulls(config)
            _refuse_dropped(config, parser.held)
        return config
    cause = _explain(message, parser)
    for end, layer in enumerate(layers, 1):
        if "is missing" not in cause and _error_of(parser, layers[:end]) == message:
            raise ConfigError(f"{layer.name}: {cause}")
    raise ConfigError(cause)


def _merged(parser: Parser, layers: Sequence[Layer]) -> Namespace:
    parser.held = {}
    with warnings.catch_warnings():
        # That settings carry over to another class is what we document.
        warnings.filterwarnings("ignore", "(?s).*(JSONARGPARSE_DEPRECATION|Changing class_path)")
        return parser.parse_args([layer.argument(parser.held) for layer in layers])


def _error_of(parser: Parser, layers: Sequence[Layer]) -> str | None:
    try:
        _merged(parser, [each for each in layers if not each.name.startswith("--print_config")])
    except ArgumentError as error:
        return str(error)
    return None


def _refuse_dropped(config: Namespace, held: dict[str, Any]) -> None:
    """The parser sees an empty mapping for each that is ``held``, and lets an unknown one pass."""
    data = config.get("data") or Namespace()
    for name in held:
        if held[name] and name not in vars(data.get("init_args") or data):
            kind = str(data.get("class_path", "this data")).rpartition(".")[2]
            raise ConfigError(f"{name} is not a setting of {kind}. It needs steps in a simulator.")


def _refuse_other_bases(config: Namespace, layers: Sequence[Layer]) -> None:
    """Where it wants a number, jsonargparse reads text as YAML 1.1, in which 1:30 is 90."""
    for layer in layers:
        for text in re.findall(rf'(?<=["=])({OTHER_BASE.pattern})(?="|$)', layer.argument({})):
            if text not in (parsed := repr(config)) and re.search(rf"\b{yaml.safe_load(text)}\b", parsed):
                raise ConfigError(f"{layer.name} has {text} where a number belongs. Write it in base 10.")


def _refuse_nulls(value: Any) -> None:
    """Among a named class's arguments, jsonargparse lets null pass for any type."""
    if isinstance(value, Namespace) and isinstance(value.get("init_args"), Namespace):
        for name, declared in _arguments_of(value.class_path).items():
            annotation = str(declared.annotation)
            optional = declared.default is None or re.search("None|Optional|Any|empty", annotation)
            # The spec is linked later.
            if vars(value.init_args).get(name, True) is None and not optional and name != "spec":
                raise ConfigError(f"{name} cannot be null. Give it a value, or leave it out.")
    inner = vars(value).values() if isinstance(value, Namespace) else value if type(value) is list else ()
    for each in inner:
        _refuse_nulls(each)


def _explain(message: str, parser: Parser) -> str:
    path = re.findall(r"(?:Parser key \"|Group ')([^\"']+)", message)
    classes = re.findall(r"given class_path '([^']+)'", message)
    key = ".".join(path)
    if unknown := re.search(r"[Oo]ption '([^']+)'|unrecognized arguments: --([^=\s]+)", message):
        name = unknown[1] or unknown[2]
        known = [*_arguments_of(classes[-1])] if classes else [o.dest for o in internals.options(parser)]
        # A subclass can fix a setting of its base's, which then is no suggestion.
        typed = name if classes else ".".join([*path, name])
        close = [] if typed in known else difflib.get_close_matches(typed, known, n=1)
        owner = f" of {classes[-1].rpartition('.')[2]}" if classes else ""
        hint = f"Did you mean {close[0]}?" if close else "--print_config shows them all."
        if name in MOVED and MOVED[name].partition(".")[0] in known:
            hint = f"It is now {MOVED[name]}, as the changelog shows."
        if name in REMOVED and "head_steps" in known:
            hint = "It is gone, as the changelog explains. Delete it."
        return f"{'.'.join([*path, name])} is not a setting{owner}. {hint}"
    if required := re.search(r"arguments are required: (.+)", message):
        name = ".".join([*path, required[1]]).replace(".init_args", "")
        return f"{name} is missing. Set it in a config or with --{name.split(',')[0]}=..."
    if class_name := re.search(r"Expected a dot import path string: (.+)", message):
        ours = {
            *METHODS,
            *nn.__all__,
            *planners.__all__,
            *callbacks.__all__,
            *agents.__all__,
            *replay.__all__,
        }
        close = [] if class_name[1] in ours else difflib.get_close_matches(class_name[1], ours, 1, 0.75)
        hint = f"Did you mean {close[0]}?" if close else "Name your own as module.Class."
        return f"{key} names {class_name[1]}, which is no such class among those that it takes. {hint}"
    if "Expected an instantiatable class" in message:
        return f"{key} needs a class that is more than a base. Name one first, with --{key}=NAME."
    if expected := re.findall(r"Expected (?:a )?(?:<class '([^']+)'>|typing\.Literal\[([^]]+)\])", message):
        cause = re.findall(r"class_path '.+':\n\s*(.+)", message)
        if classes and len(path) <= len(classes) and cause:
            return f"{key} cannot use {classes[-1]}: {cause[-1]}"
        # The innermost union is the setting's own. The unions around it only add null.
        options = dict.fromkeys(_TYPE_NAMES.get(kind, kind) or values for kind, values in expected)
        given = re.search(r"(?:Got value|Given value): (.+)", message)
        wanted = " or ".join(option for option in options if option != "null")
        if wanted:
            return f"{key} must be {wanted}" + (f", but is {given[1]}." if given else ".")
    lines = [line for line in (line.strip(" -") for line in message.splitlines()) if line]
    rest = " ".join(line for line in lines if not re.match(_NOISE, line))
    return f"{key}: {rest}" if key else rest


def _arguments_of(class_path: str) -> dict[str, inspect.Parameter]:
    try:
        cls = import_class(class_path, object)
    except CheckpointError:
        return {}
    bases: list[Any] = [base for base in cls.__mro__[::-1] if base not in LightningDataModule.__mro__]
    signatures = [inspect.signature(base.__init__) for base in bases]
    return {name: each for signature in signatures for name, each in signature.parameters.items()}


@contextmanager
def blaming(layers: Sequence[Layer]) -> Iterator[None]:
    """Turn a constructor's refusal into a ConfigError that names the file or flag behind it."""
    try:
        yield
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise ConfigError("These settings need more memory than there is. Lower the model's sizes.") from None
    except (ValueError, MisconfigurationException, ModuleNotFoundError) as error:
        # jsonargparse wraps what a nested constructor raises.
        cause: BaseException = error
        while not isinstance(cause, ConfigError) and cause.__cause__ is not None:
            cause = cause.__cause__
        message = str(cause).strip()
        source = source_of(message.removeprefix("Unknown ").partition(" ")[0], layers)
        raise ConfigError(f"{source.name}: {message}" if source else message) from None
