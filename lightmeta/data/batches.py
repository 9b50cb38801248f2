"""What a DataModule hands to Lightning in place of a DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningDataModule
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


def training_batches(data: LightningDataModule, count: int, fresh: Callable[[Any], TensorDict]) -> Batches:
    """``fresh(method)`` whenever the method wants trials, and empty batches while it has updates due."""

    def batch(_: int) -> TensorDict:
        assert data.trainer is not None
        method: Any = data.trainer.lightning_module
        if not method.wants_trials:
            return TensorDict(batch_size=(0,))
        with method._stopwatch.timing("collecting"):
            return fresh(method)

    return Batches(count, batch)
