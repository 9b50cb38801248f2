"""What a DataModule hands to Lightning in place of a DataLoader."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn
from tensordict import TensorDict

from lightmeta.errors import CheckpointError, ConfigError
from lightmeta.methods import Method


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


def method_of(data: LightningDataModule) -> Method:
    method = data.trainer and data.trainer.lightning_module
    if not isinstance(method, Method):
        raise ConfigError(f"A {type(data).__name__} feeds only a lightmeta.Method.")
    return method


def training_batches(data: LightningDataModule, count: int, fresh: Callable[[Method], TensorDict]) -> Batches:
    """``fresh(method)`` whenever the method wants trials, and empty batches while it has updates due."""

    def batch(_: int) -> TensorDict:
        method = method_of(data)
        if not method.wants_trials:
            return TensorDict(batch_size=(0,))
        with method.timing("collecting"):
            return fresh(method)

    return Batches(count, batch)


def require_same_logs(data: LightningDataModule, stored: str, found: str, root: Path) -> None:
    """Refuse to resume on logs with another fingerprint. A trained agent may be scored beside any."""
    if (data.trainer is None or data.trainer.state.fn == TrainerFn.FITTING) and stored != found:
        raise CheckpointError(
            f"The logs in {root} have changed since this run's checkpoint. Restore them to continue it, or "
            "start a new run with another --trainer.default_root_dir."
        )
