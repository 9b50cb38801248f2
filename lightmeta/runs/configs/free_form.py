"""The settings that belong to the user's env, which go round the parser.

jsonargparse reads text a second time, so that '007' becomes 7, and it takes configs as JSON, which has no
infinity and only text for keys. So it sees only an empty mapping or list in the place of each.
"""

from collections.abc import Sequence
from typing import Any

from lightmeta.settings.comparing import ENV_KEYS

FREE_FORM_KEYS = (*ENV_KEYS, "train_tasks", "val_tasks", "test_tasks", "columns", "constraints")
MAPPINGS = ("env_kwargs", "vary", "test_vary", "columns", "constraints")


def set_aside(value: Any, place: Sequence[Any], held: dict[str, Any]) -> Any:
    """What the parser gets of the ``value`` at ``place`` in a config. The rest is merged into ``held``."""
    block, *rest = [key for key in place if key != "init_args"] or [None]
    if block != "data":
        return value
    if not rest and isinstance(value, dict):
        return {key: set_aside(item, [*place, key], held) for key, item in value.items()}
    if not rest or (name := str(rest[0]).rstrip("+")) not in FREE_FORM_KEYS:
        return value
    earlier = held.pop(name, None)
    if entry := rest[1:]:
        for key in reversed(entry):
            value = {key: value}
        held[name] = (earlier if isinstance(earlier, dict) else {}) | value
        return 0
    if not isinstance(value, dict if name in MAPPINGS else list):
        return value
    held[name] = [*earlier, *value] if rest[0].endswith("+") and isinstance(earlier, list) else value
    return type(value)()


def with_held(settings: dict[str, Any], held: dict[str, Any]) -> dict[str, Any]:
    """A DataModule's parsed ``settings``, with what was set aside in its place again."""
    return settings | {name: held[name] for name in held if isinstance(settings.get(name), dict | list)}
