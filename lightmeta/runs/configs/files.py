"""Finding and reading a config file, as people really type them."""

import difflib
import re
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from lightmeta.catalog import shipped_configs
from lightmeta.errors import ConfigError
from lightmeta.runs.configs.free_form import FREE_FORM_KEYS
from lightmeta.settings.limits import MOST_BYTES, MOST_NESTING, MOST_VALUES
from lightmeta.storage.migrations import migrate_config

SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
# The parser's YAML 1.1 reads 1:3 as 63 and 010 as 8. In a config they are text and ten.
OTHER_BASE = re.compile(r"(?<![\w.])[-+]?(?:\d[\d_]*(?::[0-5]?\d)+(?:\.[\d_]*)?|0[0-7_]+)(?![\w.])")


class Scientific(float):
    """A number such as ``1e3``, which is a count in our settings and a float in an env's."""


_BLANK = object()


class _Resolver(VersionedResolver):
    """YAML 1.2, but a blank is not null, a date is text, and ``no`` is false, as people mean it."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0]:
            if not value or SCIENTIFIC.match(value):
                return Tag(suffix="!scientific" if value else "!blank")
            if re.fullmatch("[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF", value):
                return Tag(suffix="tag:yaml.org,2002:bool")
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor): ...


_Constructor.add_constructor("!scientific", lambda _, node: Scientific(node.value))
_Constructor.add_constructor("!blank", lambda *_: _BLANK)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Writes what YAML 1.1 and 1.2 read alike, since people read a run's config.yaml with either."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("!number", re.compile(r"[-+]?(0o|\.?\d)[\d_.eE+-]*$"), [*"-+.0123456789"])
# Only a checkpoint's settings hold such values: paths and NumPy's.
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def as_yaml(value: Any, *, inline: bool = False) -> str:
    """The text that reads back as ``value``."""
    if not inline:
        return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    text = yaml.dump([value], Dumper=_Dumper, sort_keys=False, default_flow_style=True, width=sys.maxsize)
    return text.strip()[1:-1]


def find_config(name: str) -> Path:
    """The file called ``name`` if there is one, and otherwise the shipped config."""
    if not name:
        raise ConfigError("--config needs a file or a shipped name, such as pearl.yaml.")
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.exists() and not path.is_dir():
        return path
    for key, file in shipped.items():
        if name in (key, key.removesuffix(".yaml"), key.replace(".yaml", ".yml")):
            return file
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    close = difflib.get_close_matches(name, [*nearby, *shipped], n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise ConfigError(f"{name} is neither a file nor a shipped config. {hint}`lightmeta list` shows those.")


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    if len(text) > MOST_BYTES:
        raise ConfigError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for a config.")
    try:
        content = _load(text, str(path))
    except MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        has_tab = re.match(rb" *\t", b"".join(text.splitlines()[line : line + 1]))
        cause = "there is a tab; YAML needs spaces" if has_tab else str(error.problem)
        cause = re.sub(r'(?s)found duplicate key "(.*?)" with.*', r"\1 is set twice", cause)
        raise ConfigError(f"{path}, line {line + 1}: {cause}.") from None
    except YAMLError as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{path} is not UTF-8 text ({cause}). Save it as UTF-8.") from None
    if not isinstance(content, dict):
        found = "is empty" if content in (None, _BLANK) else "does not hold `key: value` settings"
        raise ConfigError(f"{path} {found}. A config has blocks such as model: and data:.")
    return migrate_config(settled(content))


def read_settings(text: str, name: str) -> dict[str, Any]:
    """The settings that the parser has dumped."""
    return settled(_load(text, name))


def read_value(text: str, key: str) -> Any:
    """The value of the flag ``key``, read as in a file. What is not YAML is text."""
    place = tuple(key.lstrip("-").rstrip("+").split("."))
    try:
        value = _load(text, key)
    except YAMLError:
        return text
    # YAML would take '#fff' for a comment.
    return text if text.lstrip()[:1] in ("", "#") else settled(value, place)


def _load(text: str | bytes, name: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Resolver, reader.Constructor = _Resolver, _Constructor
    try:
        # Before anything is built from it, while each alias is still one node.
        if (root := reader.compose(text)) is not None:
            _measure(root, name, {})
            return reader.constructor.construct_document(root)
    except RecursionError:
        raise ConfigError(f"{name} is nested more than {MOST_NESTING} deep.") from None
    except ConfigError:
        raise
    except (KeyError, ValueError) as error:
        raise ConfigError(f"{name} has a value that does not fit its YAML type: {error!s:.100}.") from None


def _measure(node: Node, name: str, known: dict[Node, Any], level: int = 0) -> tuple[int, int, int]:
    """The values, the characters and the depth of ``node``, with its aliases written out."""
    if isinstance(node, ScalarNode):
        return 1, len(node.value), 0
    where = f"{name}, line {node.start_mark.line + 1}"
    if node not in known:
        known[node] = None
        inner = chain(*node.value) if isinstance(node, MappingNode) else node.value
        parts = [(1, 0, 0), *(_measure(each, name, known, level + 1) for each in inner)]
        values, sizes, depths = zip(*parts, strict=True)
        known[node] = sum(values), sum(sizes), 1 + max(depths)
    if known[node] is None:
        raise ConfigError(f"{where}: *{node.anchor} is used inside itself.")
    count, size, depth = known[node]
    if depth + bool(level) > MOST_NESTING:
        raise ConfigError(f"{where}: settings are nested more than {MOST_NESTING} deep.")
    if count > MOST_VALUES or size > MOST_BYTES:
        limits = f"{MOST_VALUES:,} values or {MOST_BYTES >> 20} MiB"
        raise ConfigError(f"{where}: with aliases written out, it is past {limits}.")
    return count, size, depth


def settled(value: Any, place: tuple[Any, ...] = ()) -> Any:
    """``value`` without its blank settings, and with its numbers in the type that suits their place."""
    path = [key for key in place[:4] if key != "init_args"]
    in_env = len(path) > 2 and path[0] == "data" and path[1] in FREE_FORM_KEYS
    if isinstance(value, dict):
        # Inside an env's own values a blank is data, and `{size:3}` is a slip that must be named.
        return {
            settled(key, (*place, key)): settled(item, (*place, key))
            for key, item in value.items()
            if in_env or item is not _BLANK or not re.fullmatch(r"[\w.]+", str(key))
        }
    if isinstance(value, list):
        return [settled(item, (*place, 0)) for item in value if in_env or item is not _BLANK]
    if isinstance(value, Scientific):
        is_count = not in_env and value.is_integer() and abs(value) < 2**53
        return int(value) if is_count else float(value)
    return None if value is _BLANK else value
