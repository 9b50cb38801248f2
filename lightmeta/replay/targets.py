"""Steps that are ready to be learned from, so that a gradient step costs no pass of a memory."""

import math
from typing import Any

import torch
from torch import Tensor

from lightmeta.replay.trials import random_below
from lightmeta.spec import Transitions


class TargetCache:
    """Holds the latest ``Transitions``, with their features and targets as they were when they came.

    It turns over within a few updates, so those are never much older than a target network is.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self._shapes = capacity, dict[str, torch.Size]()
        self._rows = torch.empty(0, 0, device=device)
        self._written = torch.zeros((), dtype=torch.long, device=device)

    @torch.compiler.disable  # Its first call makes the rows, so the second would compile again.
    @torch.no_grad()
    def add(self, batch: Transitions, valid: Tensor) -> None:
        """Keep the steps of ``batch [trials, time]`` that are ``valid [trials, time]``."""
        columns = {name: column for name, column in batch._asdict().items() if column is not None}
        self._shapes = {name: column.shape[2:] for name, column in columns.items()}
        rows = torch.cat([column.reshape(valid.numel(), -1).float() for column in columns.values()], 1)
        if not len(self._rows):
            # Padding goes to one more row, which is never read.
            self._rows = rows.new_zeros(self.capacity + 1, rows.shape[1])
        counts = valid.flatten().long()
        places = (self._written + counts.cumsum(0) - 1) % self.capacity
        self._rows.index_copy_(0, places.where(counts > 0, self.capacity), rows)
        self._written += counts.sum()

    def sample(self, count: int) -> Transitions:
        """``[count]`` of them, drawn with replacement."""
        rows = self._rows.index_select(0, random_below(self._written.clamp(max=self.capacity), (count,)))
        parts = rows.split([math.prod(shape) for shape in self._shapes.values()], 1)
        pairs = zip(self._shapes.items(), parts, strict=True)
        return Transitions(**{name: part.reshape(count, *shape) for (name, shape), part in pairs})

    def state_dict(self) -> dict[str, Any]:
        written = int(self._written)
        return {"rows": self._rows[: min(written, self.capacity)].to("cpu", copy=True), "written": written}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows = state["rows"][: self.capacity].to(self._rows.device)
        self._rows = rows.new_zeros((self.capacity + 1) * bool(len(rows)), rows.shape[1])
        self._rows[: len(rows)] = rows
        fits = len(state["rows"]) == min(state["written"], self.capacity)
        self._written.fill_(state["written"] if fits else len(rows))
