"""Finding and reading a config file, as people really type them."""

import difflib
import re
from pathlib import Path
from typing import Any

import yaml

from lightmeta.catalog import shipped_configs
from lightmeta.errors import ConfigError

BLOCKS = ("model", "data", "trainer")
SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def scientific_number(text: str) -> int | float:
    """``1e6`` as an integer, so that it can be a count, and ``3e-4`` as a float."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


class _Loader(yaml.SafeLoader):
    """Reads scientific notation, keeps dates as text, and refuses a repeated key."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and SCIENTIFIC.match(value):
            return "!scientific"
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_constructor("!scientific", lambda _, node: scientific_number(node.value))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def find_config(name: str) -> Path:
    """The file called ``name`` if there is one, and otherwise the shipped config."""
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
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = "there is a tab; YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        raise ConfigError(f"{path}{line}: {cause}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from None
    if not isinstance(content, dict):
        found = "is empty" if content is None else "does not hold `key: value` settings"
        raise ConfigError(f"{path} {found}. A config has blocks such as model: and data:.")
    # A block whose lines are all commented out says nothing.
    return {key: value for key, value in content.items() if value is not None or key not in BLOCKS}
