"""Configs as Python gives them: names, paths and mappings."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightmeta.errors import ConfigError
from lightmeta.runs.configs.files import Scientific, as_yaml, settled
from lightmeta.runs.configs.free_form import FREE_FORM_KEYS
from lightmeta.runs.configs.layers import File, Flag, Layer, pop_follows_budget, read_file
from lightmeta.settings.limits import is_bounded
from lightmeta.storage.migrations import migrate_config
from lightmeta.storage.recipe import Rebuildable, arguments_of, class_path

Config = str | os.PathLike[str] | Mapping[str, Any] | Layer


def layers_of(configs: Sequence[Config], settings: Mapping[str, Any] | None = None) -> list[Layer]:
    """The layers of ``configs``, and then those of the keywords in ``settings``."""
    layers: list[Layer] = []
    for place, config in enumerate(configs, 1):
        if isinstance(config, File | Flag):
            layers.append(config)
        elif isinstance(config, str | os.PathLike):
            layers.append(read_file(os.fspath(config)))
        elif isinstance(config, Mapping):
            layers += _of_mapping(config, f"config {place}")
        else:
            raise ConfigError(
                f"A config is a name, a path or a mapping, but config {place} is {config!r:.60}."
            )
    return layers + [
        each for key, value in (settings or {}).items() for each in _of_mapping({key: value}, key)
    ]


def _of_mapping(mapping: Mapping[str, Any], name: str) -> list[Layer]:
    """A dotted key changes one setting, as a flag does."""
    if not is_bounded(dict(mapping)):
        raise ConfigError(f"{name} holds itself, or has too many values.")
    for key in (key for key in map(str, mapping) if key.endswith(".help") or key in ("help", "print_config")):
        raise ConfigError(f"{key} is not a setting. `lightmeta fit --{key}` prints that.")
    content = {str(key): _plain(value, str(key)) for key, value in mapping.items()}
    flags = [
        _flag(key, settled(value, tuple(key.split(".")))) for key, value in content.items() if "." in key
    ]
    rest = migrate_config(
        settled({key: value for key, value in content.items() if "." not in key}), imports=True
    )
    return [File(name, rest, follows_budget=pop_follows_budget(rest, name), is_mapping=True), *flags]


def _flag(key: str, value: Any) -> Flag:
    """The parser takes text as it is, but an env's values are read as YAML."""
    is_envs = not set(FREE_FORM_KEYS).isdisjoint(key.split("."))
    return Flag(f"--{key}", value if isinstance(value, str) and not is_envs else as_yaml(value, inline=True))


def _plain(value: Any, key: str) -> Any:
    """``value`` as a file would have it, since a run's ``config.yaml`` must be enough to repeat it."""
    in_data = key.startswith(("data", "init_from")) and not key.endswith(("data", "class_path"))
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Rebuildable):
        return {"class_path": class_path(type(value)), "init_args": _plain(arguments_of(value), key)}
    if isinstance(value, Mapping):
        return {_plain(name, key): _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, key) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float):
        # 3e5 may be a count. 1.0 is none, and to the Trainer it means all.
        return Scientific(value) if value and value % 10 == 0 else float(value)
    if value is None or type(value) in (bool, int, str):
        return value
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if name and getattr(sys.modules.get(module), name, None) is value:
        return class_path(value) if isinstance(value, type) and not in_data else f"{module}:{name}"
    raise ConfigError(
        f"{key} is {value!r:.60}, which a config cannot hold. Give plain data, a part, or a class or "
        "function from the top level of a module. For an object, give its class_path and init_args."
    )
