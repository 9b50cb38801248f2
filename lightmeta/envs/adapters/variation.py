"""The ``vary`` setting: a distribution for each named number of a task."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightmeta.errors import ConfigError

KINDS = ("uniform", "log_uniform", "integer", "choice")
FORM = "{uniform: [low, high]}, {log_uniform: [low, high]}, {integer: [low, high]} or {choice: [a, b, ...]}"


class Distribution:
    """One entry of ``vary``, such as ``{"uniform": [2, 20]}``.

    Attributes:
        scales: Whether a draw multiplies the env's own value, in place of replacing it.
    """

    def __init__(self, entry: Any, where: str) -> None:
        kinds = [key for key in entry if key != "scale"] if isinstance(entry, Mapping) else []
        if len(kinds) != 1 or kinds[0] not in KINDS:
            raise ConfigError(f"{where} must be {FORM}, but is {entry}.")
        self.kind, self.values, self.scales = kinds[0], entry[kinds[0]], entry.get("scale", False)
        if not isinstance(self.scales, bool):
            raise ConfigError(f"{where} needs true or false for scale, but has {self.scales!r}.")
        if not (isinstance(self.values, list | tuple) and self.values):
            raise ConfigError(f"{where} needs a list for {self.kind}, but has {self.values!r}.")
        if self.kind == "choice":
            return
        finite = all(isinstance(value, int | float) and math.isfinite(value) for value in self.values)
        if not (finite and len(self.values) == 2 and self.values[0] <= self.values[1]):
            raise ConfigError(f"{where} needs two numbers, the lower first, but has {self.values}.")
        if self.kind == "log_uniform" and self.values[0] <= 0:
            raise ConfigError(f"{where} needs numbers above 0 for log_uniform, but has {self.values}.")
        if self.kind == "integer" and any(value % 1 or abs(value) >= 2**63 for value in self.values):
            raise ConfigError(f"{where} needs whole numbers for integer, but has {self.values}.")

    def sample(self, rng: np.random.Generator, like: Any = None) -> Any:
        """One draw, as plain data. A range gives an independent number for each entry of ``like``."""
        if self.kind == "choice":
            return self.values[int(rng.integers(len(self.values)))]
        if self.kind == "integer":
            low, high = map(int, self.values)
            return rng.integers(low, high, np.shape(like), endpoint=True).tolist()
        low, high = np.log(self.values) if self.kind == "log_uniform" else self.values
        drawn = rng.uniform(low, high, np.shape(like))
        return (np.exp(drawn) if self.kind == "log_uniform" else drawn).tolist()


Variation = dict[str, Distribution]


def read_variation(setting: Mapping[str, Any] | None, key: str) -> Variation:
    """The distributions of the setting called ``key``."""
    if setting is not None and not isinstance(setting, Mapping):
        raise ConfigError(f"{key} must map names to distributions, as in {{g: {{uniform: [2, 20]}}}}.")
    # Sorted, so that the tasks do not depend on the order in which a config lists the names.
    entries = sorted((str(name), entry) for name, entry in (setting or {}).items())
    return {name: Distribution(entry, f"{key} for {name}") for name, entry in entries}
