"""Sizes that follow the episodes, but change seldom, because each change captures the update again."""

import math
from typing import Any


def covering(size: int, need: int, slack: int = 2) -> int:
    """``size`` while that is 1 to ``slack`` times ``need``. Then one with room to grow; at first ``need``."""
    if need <= size <= slack * need:
        return size
    return need + need // 4 if size else need


class BatchSize:
    """How many rows a minibatch has. It stays within a factor of 1.5 of what is wanted."""

    def __init__(self) -> None:
        self.count = self._rows = 0

    def follow(self, wanted: int, *, among: int) -> None:
        """Suit a round of ``among`` rows."""
        self._rows, wanted = among, min(wanted, among)
        if not wanted / 1.5 <= self.count <= 1.5 * wanted:
            self.count = wanted

    @property
    def batches(self) -> int:
        """How many minibatches cover that round."""
        return math.ceil(self._rows / self.count)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
