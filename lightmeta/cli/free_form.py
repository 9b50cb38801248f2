"""Carrying the settings that belong to the user's env past the parser.

jsonargparse reads text a second time, so that '007' becomes 7, and it takes configs as JSON, which has no
infinity and only text for keys. So it is given a ticket for each value, and merges and checks those.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

from lightmeta.settings.comparing import ENV_KEYS

FREE_FORM_KEYS = (*ENV_KEYS, "train_tasks", "val_tasks", "test_tasks")


class Tickets:
    """Holds values, and hands out plain words in their place."""

    def __init__(self) -> None:
        self._prefix = f"value{secrets.token_hex(4)}n"
        self._values: dict[str, Any] = {}

    def hold(self, value: Any) -> str:
        self._values[ticket := f"{self._prefix}{len(self._values)}"] = value
        return ticket

    def hide(self, setting: Any) -> Any:
        """A mapping with a ticket for each value, or a list with one ticket for all of its items."""
        if isinstance(setting, dict):
            return {str(name): self.hold(value) for name, value in setting.items()}
        if isinstance(setting, list | tuple) and setting:
            return [self.hold(list(setting))]
        return setting

    def reveal(self, setting: Any) -> Any:
        if isinstance(setting, dict):
            return {name: self.reveal(value) for name, value in setting.items()}
        if isinstance(setting, list):
            return [item for each in setting for item in (self._values[each] if self._is(each) else [each])]
        return self._values[setting] if self._is(setting) else setting

    def reveal_in(self, text: str, show: Callable[[Any], str]) -> str:
        """``text`` with the values in place of the tickets. A list of one ticket becomes the list held."""
        ticket = rf"{self._prefix}\d+"
        pattern = rf"\['({ticket})'\]|\n *- ({ticket})|({ticket})"
        return re.sub(pattern, lambda m: " " * bool(m[2]) + show(self._values[m[m.lastindex or 0]]), text)

    def _is(self, value: Any) -> bool:
        return isinstance(value, str) and value in self._values
