"""Finding and reading a config file, as people really type them."""

import difflib
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from lightmeta.catalog import shipped_configs
from lightmeta.errors import ConfigError
from lightmeta.runs.configs.free_form import FREE_FORM_KEYS
from lightmeta.settings.limits import MOST_BYTES, MOST_NESTING, MOST_VALUES
from lightmeta.storage.migrations import migrate_config

SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
# YAML 1.1 reads 1:3 as 63 and 010 as 8. Here they are text and ten, as in YAML 1.2.
OTHER_BASE = re.compile(r"(?<![\w.])[-+]?(?:\d[\d_]*(?::[0-5]?\d)+(?:\.[\d_]*)?|0[0-7_]+)(?![\w.])")


class Scientific(float):
    """A number such as ``1e3``, which is a count in our settings and a float in an env's."""


_BLANK = object()


class _Loader(yaml.CSafeLoader):
    """Reads scientific notation, keeps dates as text, tells blank from null, and refuses a repeated key.

    A YAML 1.2 library would need the first three too, and ruamel's refuses a tab before a comment.
    """

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and (not value or SCIENTIFIC.match(value)):
            return "!scientific" if value else "!blank"
        if kind is yaml.ScalarNode and implicit[0] and OTHER_BASE.fullmatch(value):
            return "tag:yaml.org,2002:str" if ":" in value else "!decimal"
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := (key.tag, str(key.value))) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("!scientific", lambda _, node: Scientific(node.value))
_Loader.add_constructor("!decimal", lambda _, node: int(node.value.replace("_", "")))
_Loader.add_constructor("!blank", lambda *_: _BLANK)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that ``_Loader`` would take for a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("!scientific", SCIENTIFIC, [*"-+.0123456789"])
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


def read_config(path: Path, *, imports: bool = False) -> dict[str, Any]:
    """Its settings in today's format. ``imports`` if the user has named it, and so its classes."""
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    if len(text) > MOST_BYTES:
        raise ConfigError(f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for a config.")
    try:
        content = _load(text, str(path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = b"".join(text.splitlines()[line : line + 1]).decode(errors="replace")
        cause = (
            "there is a tab; YAML needs spaces"
            if re.match(" *\t", shown)
            else f"{error.problem}, in {shown.strip(' ')!r:.60}"
        )
        if "\xa0" in text.decode(errors="replace"):
            cause += ". The file has a no-break space, as a web page leaves; YAML needs plain ones"
        raise ConfigError(f"{path}, line {line + 1}: {cause}.") from None
    except yaml.YAMLError as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{path} is not UTF-8 text ({cause}). Save it as UTF-8.") from None
    if not isinstance(content, dict):
        found = "is empty" if content in (None, _BLANK) else "does not hold `key: value` settings"
        raise ConfigError(f"{path} {found}. A config has blocks such as model: and data:.")
    return migrate_config(settled(content), imports=imports)


def read_settings(text: str, name: str) -> dict[str, Any]:
    """The settings that the parser has dumped."""
    return settled(_load(text, name))


def read_value(text: str, key: str) -> Any:
    """The value of the flag ``key``, read as in a file. What is not YAML is text."""
    place = tuple(key.lstrip("-").rstrip("+").split("."))
    try:
        value = _load(text, key)
    except yaml.YAMLError:
        if text.count("[") + text.count("{") > MOST_NESTING:
            raise ConfigError(
                f"{key} is not valid YAML, or is nested more than {MOST_NESTING} deep."
            ) from None
        return text
    # YAML would take '#fff' for a comment.
    return text if text.lstrip()[:1] in ("", "#") else settled(value, place)


def _load(text: str | bytes, name: str) -> Any:
    _require_limits(text, name)
    try:
        return yaml.load(text, _Loader)
    except (KeyError, ValueError) as error:
        raise ConfigError(f"{name} has a value that does not fit its YAML type: {error!s:.100}.") from None


def _require_limits(text: str | bytes, name: str) -> None:
    """Measure the config as if its aliases were written out, before anything is built from it."""
    values = size = 0
    # For each open container: its anchor, the totals at its start, and the deepest level within it.
    stack: list[list[Any]] = []
    anchored: dict[str | None, tuple[int, int, int] | None] = {}
    for event in yaml.parse(text, _Loader):
        depth, cause = len(stack), None
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append([event.anchor, values, size, depth := depth + 1])
            values, anchored[event.anchor] = values + 1, None
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before, depth = stack.pop()
            anchored[anchor] = values - values_before, size - size_before, depth - len(stack)
        elif isinstance(event, yaml.ScalarEvent):
            values, size = values + 1, size + len(event.value)
            anchored[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if target := anchored.get(event.anchor, (0, 0, 0)):
                values, size, depth = values + target[0], size + target[1], depth + target[2]
            else:
                cause = f"*{event.anchor} is used inside itself"
        if stack:
            stack[-1][3] = max(stack[-1][3], depth)
        if depth > MOST_NESTING:
            cause = f"settings are nested more than {MOST_NESTING} deep"
        elif values > MOST_VALUES or size > MOST_BYTES:
            cause = f"with aliases written out, it is past {MOST_VALUES:,} values or {MOST_BYTES >> 20} MiB"
        if cause:
            assert event.start_mark is not None
            raise ConfigError(f"{name}, line {event.start_mark.line + 1}: {cause}.")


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
