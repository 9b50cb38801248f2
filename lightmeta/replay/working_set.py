"""The data that one round of updates works on."""

from typing import Any

import torch
from torch import Tensor


class WorkingSet:
    """Named tensors that share a first axis, dealt out in minibatches.

    Refilling writes in place, so a captured update keeps reading the right memory.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._columns: dict[str, Tensor] = {}
        self._order = torch.zeros(0, dtype=torch.long, device=device)
        self._cursor = torch.zeros((), dtype=torch.long, device=device)
        self._length = torch.zeros((), dtype=torch.long, device=device)

    def fill(self, columns: dict[str, Tensor], *, usable: Tensor | None = None, passes: int = 1) -> None:
        """Replace the content, with the same shapes each time.

        Args:
            columns: Tensors ``[rows, ...]``.
            usable: ``[rows]``; only rows where it is true are dealt. By default all are.
            passes: How many shuffles follow each other before the order repeats.
        """
        if usable is None:
            usable = torch.ones(len(next(iter(columns.values()))), device=self.device)
        if not self._columns:
            self._columns = {name: torch.empty_like(value) for name, value in columns.items()}
            self._order = self._order.new_zeros(passes * len(usable))
        for name, value in columns.items():
            self._columns[name].copy_(value)
        rows = usable.nonzero().squeeze(1)
        order = torch.cat([rows[torch.randperm(len(rows), device=self.device)] for _ in range(passes)])
        self._order[: len(order)] = order
        self._length.fill_(len(order))
        self._cursor.zero_()

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> Tensor:
        """A whole column."""
        return self._columns[name]

    def deal(self, count: int) -> dict[str, Tensor]:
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
