"""The command line as layers of settings: config files and flags, of which the later win."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightmeta.cli.config_files import SCIENTIFIC, find_config, read_config, scientific_number
from lightmeta.errors import ConfigError

# Data settings that only make sense for the env that they were written for.
FAMILY_KEYS = ("env_kwargs", "train_tasks", "val_tasks", "test_tasks", "episodes_per_trial", "episode_steps")


@dataclass
class File:
    """The settings of one file, under the name that the user gave it."""

    name: str
    content: dict[str, Any]

    @property
    def data(self) -> dict[str, Any]:
        """The DataModule's arguments, whether the block is flat or has a class path."""
        block = self.content.get("data")
        arguments = block.get("init_args", block) if isinstance(block, dict) else None
        return arguments if isinstance(arguments, dict) else {}

    @property
    def env(self) -> Any:
        return self.data.get("env")

    def argument(self) -> str:
        return f"--config={json.dumps(self.content, ensure_ascii=False, default=str)}"


@dataclass
class Flag:
    """``--key=value``, or a switch without a value."""

    key: str
    value: str | None = None

    @property
    def name(self) -> str:
        return self.argument()

    @property
    def env(self) -> str | None:
        return self.value if self.key in ("--data.env", "--data.init_args.env") else None

    def argument(self) -> str:
        if self.value is None:
            return self.key
        is_number = SCIENTIFIC.match(self.value) and not self.key.endswith(("_dir", "_path", ".name"))
        return f"{self.key}={scientific_number(self.value) if is_number else self.value}"


Layer = File | Flag


def read_layers(arguments: Sequence[str]) -> list[Layer]:
    """Pair each option with its value, and read the config files."""
    flags: list[Flag] = []
    for argument in arguments:
        if argument.startswith("--") or argument in ("-c", "-h"):
            flags.append(Flag(*argument.split("=", 1)))
        elif flags and flags[-1].value is None:
            flags[-1].value = argument
        else:
            hint = (
                f"Write --config {argument}." if argument.endswith(("yaml", "yml")) else "Write --key=value."
            )
            raise ConfigError(f"{argument} belongs to no option. {hint}")
    return [_read_file(flag.value) if flag.key in ("-c", "--config") else flag for flag in flags]


def _read_file(name: str | None) -> File:
    if not name:
        raise ConfigError("--config needs a file or a shipped name, such as pearl.yaml.")
    return File(name, read_config(find_config(name)))


def drop_other_families(layers: Sequence[Layer]) -> None:
    """Where a layer names another env, take what was particular to the last one out of the earlier files."""
    env = None
    for index, layer in enumerate(layers):
        if layer.env is not None and env not in (None, layer.env):
            for earlier in layers[:index]:
                if isinstance(earlier, File):
                    for key in FAMILY_KEYS:
                        earlier.data.pop(key, None)
        env = layer.env or env


def config_name(layers: Sequence[Layer]) -> str | None:
    """The first config's name, without folder and suffix."""
    return next((Path(layer.name).stem for layer in layers if isinstance(layer, File)), None)


def source_of(key: str, layers: Sequence[Layer]) -> str | None:
    """The name of the last layer that sets a key of this name, at any depth."""
    for layer in reversed(layers):
        if key in (_keys(layer.content) if isinstance(layer, File) else layer.key.lstrip("-").split(".")):
            return layer.name
    return None


def _keys(content: Any) -> set[str]:
    return set(content).union(*map(_keys, content.values())) if isinstance(content, dict) else set()
