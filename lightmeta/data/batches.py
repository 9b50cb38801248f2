"""What a DataModule hands to Lightning in place of a DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDict


class Batches:
    """Makes each batch on demand. Lightning would prefetch from an iterable without a length."""

    def __init__(self, count: int, make: Callable[[int], TensorDict]) -> None:
        self.count, self.make = count, make

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[TensorDict]:
        return map(self.make, range(self.count))

    # A batch depends only on the module's state, so there is nothing to save: these tell Lightning so.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
