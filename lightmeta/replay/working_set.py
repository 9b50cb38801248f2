"""The data that one round of updates works on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightmeta.replay.sizes import covering


class WorkingSet:
    """Named tensors that share a first axis, handed out in minibatches.

    Refilling writes in place, so a captured update keeps reading the right memory.

    Attributes:
        allocations: How often the content has outgrown that memory, or has left most of it unused.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.allocations = device, 0
        self._columns: dict[str, Tensor] = {}
        self._order = torch.zeros(0, dtype=torch.long, device=device)
        self._cursor = torch.zeros((), dtype=torch.long, device=device)
        self._length = torch.zeros((), dtype=torch.long, device=device)

    def fill(
        self,
        columns: Mapping[str, Tensor | None],
        *,
        usable: Tensor | None = None,
        passes: int = 1,
        room: int = 0,
    ) -> None:
        """Replace the content. Other shapes than last time may need new memory.

        Args:
            columns: Tensors ``[rows, ...]``. One that is ``None`` is left out.
            usable: ``[rows]``; only rows where it is true are handed out. By default all are.
            passes: How many shuffles follow each other before the order repeats.
            room: The least rows of any new memory.
        """
        given = {name: value for name, value in columns.items() if value is not None}
        count = len(next(iter(given.values())))
        usable = torch.ones(count, device=self.device) if usable is None else usable
        # Spare rows cost no time, so they are given up late.
        capacity = covering(len(self._order) // passes, count, slack=16)
        capacity = capacity if passes * capacity == len(self._order) else max(capacity, room)
        shapes = {name: (capacity, *value.shape[1:]) for name, value in given.items()}
        if shapes != {name: column.shape for name, column in self._columns.items()}:
            self._columns = {}  # Freed first.
            self._columns = {name: value.new_zeros(shapes[name]) for name, value in given.items()}
            self._order, self.allocations = self._order.new_zeros(passes * capacity), self.allocations + 1
        for name, value in given.items():
            self._columns[name][:count] = value
        rows = usable.nonzero().squeeze(1)
        order = torch.cat([rows[torch.randperm(len(rows), device=self.device)] for _ in range(passes)])
        self._order[: len(order)] = order
        self._length.fill_(len(order))
        self._cursor.zero_()

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Tensor:
        """A whole column. It may end in spare rows."""
        return self._columns[name]

    def fill_valid(self, columns: Mapping[str, Tensor | None], valid: Tensor, *, passes: int = 1) -> None:
        """``fill`` with those steps of ``columns [trials, time, ...]`` that are ``valid``."""
        kept = valid.bool()
        steps = {name: each[kept] for name, each in columns.items() if each is not None}
        self.fill(steps, passes=passes, room=min(kept.numel(), 2 * int(kept.sum())))

    def next_minibatch(self, count: int) -> dict[str, Tensor]:
        """The next ``count`` rows of every column."""
        rows = self._order[(self._cursor + torch.arange(count, device=self.device)) % self._length]
        self._cursor.add_(count)
        return {name: column.index_select(0, rows) for name, column in self._columns.items()}

    def state_dict(self) -> dict[str, Any]:
        columns = {name: column.cpu() for name, column in self._columns.items()}
        place = {"cursor": int(self._cursor), "length": int(self._length)}
        return {"columns": columns, "order": self._order.cpu(), **place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._columns = {name: column.to(self.device) for name, column in state["columns"].items()}
        self._order = state["order"].to(self.device)
        self._cursor.fill_(state["cursor"])
        self._length.fill_(state["length"])
