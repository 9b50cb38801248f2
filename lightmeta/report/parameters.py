"""Which of the tasks' parameters a figure shows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MOST_PANELS = 4


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def telling_names(rows: Sequence[Mapping[str, Any]], returns: np.ndarray) -> list[str]:
    """The entries that differ between ``rows``; of many, those that correlate most with the return."""
    columns: dict[str, Any] = {
        name: [row.get(name) for row in rows] for name in {n: 0 for row in rows for n in row}
    }
    columns = {name: values for name, values in columns.items() if len(set(map(str, values))) > 1}

    def relevance(name: str) -> float:
        if not all(map(is_number, columns[name])):
            return np.inf
        return abs(np.cov(columns[name], returns)[0, 1]) / np.std(columns[name])

    chosen = sorted(columns, key=relevance)[-MOST_PANELS:]
    return [name for name in columns if name in chosen]
