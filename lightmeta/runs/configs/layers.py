"""A run's settings as layers: configs and flags, of which the later win."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightmeta.errors import ConfigError
from lightmeta.runs.configs.files import OTHER_BASE, SCIENTIFIC, find_config, read_config, read_value
from lightmeta.runs.configs.free_form import FREE_FORM_KEYS, set_aside

# Data settings that only make sense for the env that they were written for.
FAMILY_KEYS = (
    *(key for key in FREE_FORM_KEYS if key != "columns"),
    "baseline",
    "clusters",
    "task_change_steps",
    "episodes_per_trial",
    "episode_steps",
    "workers",
)
TRAINING_KEYS = (
    "model",
    "seed_everything",
    "seeds",
    "jobs",
    "init_from",
    "total_steps",
    "planned_steps",
    "checkpoint_seconds",
    "cpu_threads",
)


@dataclass
class File:
    """The settings of one file or mapping, under the name that the user gave it.

    Attributes:
        follows_budget: Whether its numbers are for its own ``total_steps``, and are fitted to another.
    """

    name: str
    content: dict[str, Any]
    is_shipped: bool = False
    follows_budget: bool = False
    is_mapping: bool = False

    @property
    def data(self) -> dict[str, Any]:
        """The DataModule's arguments, whether the block is flat or has a class path."""
        block = self.content.get("data")
        arguments = block.get("init_args", block) if isinstance(block, dict) else None
        return arguments if isinstance(arguments, dict) else {}

    def argument(self, held: dict[str, Any]) -> str:
        """What the parser gets. The free-form settings go into ``held``."""
        content = {key: set_aside(value, [key], held) for key, value in self.content.items()}
        return f"--config={_as_json(content, self.name)}"


@dataclass
class Flag:
    """``--key=value``, or a switch without a value."""

    key: str
    value: str | None = None

    @property
    def name(self) -> str:
        return self.key if self.value is None else f"{self.key}={self.value:.100}"

    @property
    def data(self) -> dict[str, Any]:
        """The DataModule's argument that it sets, if any, with its value as text."""
        block, _, name = self.key.replace(".init_args", "").partition(".")
        return {name.partition(".")[0]: self.value} if block == "--data" else {}

    def argument(self, held: dict[str, Any]) -> str:
        if self.value is None:
            return self.key
        value, place = read_value(self.value, self.key), self.key.lstrip("-").split(".")
        if self.key.endswith("+") and not isinstance(value, list):
            value = [value]
        hidden = set_aside(value, place, held)
        # The parser's own YAML would read these numbers in another way.
        if hidden != value or (isinstance(value, list | dict) and OTHER_BASE.search(self.value)):
            return f"{self.key}={hidden if isinstance(hidden, str) else _as_json(hidden, self.key)}"
        is_number = SCIENTIFIC.match(self.value) or OTHER_BASE.fullmatch(self.value)
        is_name = self.key.endswith(("_dir", "path", ".name", "--out", "_from"))
        return f"{self.key}={value if is_number and not is_name else self.value}"


Layer = File | Flag


def _as_json(content: Any, source: str) -> str:
    try:
        return json.dumps(content, ensure_ascii=False, default=str)
    except TypeError as error:
        raise ConfigError(f"{source}: {error}.") from None


def read_file(name: str) -> File:
    """A file of the user's, or else a shipped config."""
    content = read_config(path := find_config(name), imports=True)
    is_shipped = path != Path(name).expanduser()
    return File(name, content, is_shipped, follows_budget=pop_follows_budget(content, name) or is_shipped)


def pop_follows_budget(content: dict[str, Any], name: str) -> bool:
    """Take that key out of a config's ``content``, since it is about the config and not about the run."""
    if not isinstance(follows := content.pop("follows_budget", False), bool):
        raise ConfigError(f"{name}: follows_budget must be true or false, but is {follows!r}.")
    return follows


def drop_other_families(layers: Sequence[Layer]) -> None:
    """Take out of the earlier files the data settings that a later layer supersedes.

    Another env supersedes all that was particular to the last one. ``test_vary`` and a list of
    ``test_tasks`` supersede each other.
    """
    env = None
    for index, layer in enumerate(layers):
        other_env = env not in (None, layer.data.get("env", env))
        env = layer.data.get("env", env)
        for earlier in (each.data for each in layers[:index] if isinstance(each, File)):
            dropped = list(FAMILY_KEYS) if other_env else []
            if layer.data.get("test_vary") and _lists_test_tasks(earlier):
                dropped.append("test_tasks")
            if _lists_test_tasks(layer.data):
                dropped.append("test_vary")
            for key in dropped:
                earlier.pop(key, None)


def turn_to_logs(layers: list[Layer]) -> None:
    """Where ``data.path`` is set, choose the offline DataModule, and drop earlier shipped configs' env."""
    index = next((index for index, layer in enumerate(layers) if "path" in layer.data), None)
    if index is None:
        return
    files = [layer for layer in layers[:index] if isinstance(layer, File)]
    for shipped in (file for file in files if file.is_shipped):
        for key in ("env", *FAMILY_KEYS):
            shipped.data.pop(key, None)
    # A layer that names another class comes later, and wins.
    layers.insert(0, File("data.path", {"data": {"class_path": "lightmeta.OfflineDataModule"}}))


def _lists_test_tasks(data: dict[str, Any]) -> bool:
    return str(data.get("test_tasks")).lstrip().startswith("[")


def without_training(layer: Layer, *more_keys: str) -> Layer:
    """Let a training config serve a command that trains nothing, and whose data block is flat."""
    if isinstance(layer, Flag):
        return Flag(layer.key.replace("data.init_args.", "data."), layer.value)
    content = {key: value for key, value in layer.content.items() if key not in (*TRAINING_KEYS, *more_keys)}
    data = {key: value for key, value in layer.data.items() if key != "class_path"}
    return replace(layer, content=content | {"data": data} if data else content)


def value_of(key: str, layers: Sequence[Layer]) -> Any:
    """What the last layer that sets this top-level key gives it, unchecked."""
    for layer in reversed(layers):
        if isinstance(layer, File) and key in layer.content:
            return layer.content[key]
        if isinstance(layer, Flag) and layer.key == f"--{key}" and layer.value:
            return read_value(layer.value, layer.key)
    return None


def path_of(key: str, layers: Sequence[Layer]) -> str:
    """``value_of`` for a path, which stays as it was typed."""
    source = next((each for each in reversed(layers) if value_of(key, [each]) is not None), None)
    return str(source.value if isinstance(source, Flag) else value_of(key, layers) or "")


def source_of(key: str, layers: Sequence[Layer]) -> Layer | None:
    """The last layer that sets a key of this name, at any depth."""
    for layer in reversed(layers):
        if key in (_keys(layer.content) if isinstance(layer, File) else re.split("[-.+]", layer.key)):
            return layer
    return None


def _keys(content: Any) -> set[str]:
    if isinstance(content, list):
        return set().union(*map(_keys, content))
    return set(content).union(*map(_keys, content.values())) if isinstance(content, dict) else set()
