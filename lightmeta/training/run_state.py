"""What a resumed run needs, beside the weights and optimizers that Lightning saves."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import LightningModule

from lightmeta.errors import CheckpointError
from lightmeta.training.randomness import draw_seed, get_streams, seed_streams, set_streams
from lightmeta.training.ranks import Ranks
from lightmeta.training.stopwatch import Stopwatch


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def stores_of(method: LightningModule) -> dict[str, Stateful]:
    """Replay and the like: the public attributes that have a ``state_dict``."""
    return {
        name: each for name, each in vars(method).items() if name[0] != "_" and isinstance(each, Stateful)
    }


class RunState:
    """The counters, which are the same on every rank, and each rank's random streams and stores.

    Attributes:
        backlog: The updates that are due before the next collection: a method's name, and how many calls.
        starts_trained: Whether the run began with another's weights.
        guide: What advises it: ``controller``, ``checkpoint``, ``logs`` or nothing. It is decided once.
    """

    def __init__(self) -> None:
        self.env_steps = self.updates = self.loaded_steps = 0
        self.backlog: dict[str, int] = {}
        self.starts_trained = False
        self.guide: str | None = None
        self.ranks, self.stopwatch = Ranks(), Stopwatch()
        self._restored: list[dict[str, Any]] | None = None
        self._stores_device: torch.device | None = None

    @property
    def progress(self) -> tuple[int, int]:
        return self.env_steps, self.updates

    def counters(self) -> dict[str, Any]:
        """The ``progress`` and ``seconds`` of a checkpoint's entry."""
        progress = {"env_steps": self.env_steps, "updates": self.updates, "backlog": dict(self.backlog)}
        return {
            "progress": progress | {"starts_trained": self.starts_trained, "guide": self.guide},
            "seconds": self.stopwatch.read(),
        }

    def set_counters(self, entry: dict[str, Any]) -> None:
        self.env_steps, self.updates = entry["progress"]["env_steps"], entry["progress"]["updates"]
        self.backlog, self.stopwatch = dict(entry["progress"]["backlog"]), Stopwatch(entry["seconds"])
        self.starts_trained = entry["progress"].get("starts_trained", False)
        self.guide = entry["progress"].get("guide", "")

    def gather(self, method: LightningModule, **more: Any) -> list[dict[str, Any]]:
        """The ``ranks`` of a checkpoint's entry, each with ``more``."""
        stores = {name: store.state_dict() for name, store in stores_of(method).items()}
        # Until training starts again, the loaded state is still the latest.
        return self._restored or self.ranks.gather(
            {"streams": get_streams(method.device), "stores": stores, **more}
        )

    def restore(self, entry: dict[str, Any], world_size: int) -> None:
        """Take up a checkpoint's entry. Its streams and stores wait for ``begin``."""
        if "ranks" not in entry:
            raise CheckpointError("This checkpoint holds only the agent. Resume from last.ckpt instead.")
        if len(entry["ranks"]) != world_size:
            raise CheckpointError(
                f"The checkpoint was trained on {len(entry['ranks'])} device(s), each with its own replay, "
                f"and cannot resume on {world_size}. Use the same number."
            )
        self.set_counters(entry)
        self._restored = entry["ranks"]

    def begin(self, method: LightningModule, ranks: Ranks, create_stores: Callable[[], None]) -> None:
        """Start a fit, or resume one."""
        self.ranks = ranks
        if self._stores_device != method.device:
            earlier = stores_of(method)
            create_stores()
            for name, store in earlier.items():
                if self._stores_device is None:
                    setattr(method, name, store)  # The user made it.
                elif (moved := getattr(method, name)) is not store:
                    moved.load_state_dict(store.state_dict())
            self._stores_device = method.device
        if self._restored is None:
            # Seeding gives every rank the same stream, and they would collect the same trials.
            seed_streams(draw_seed() + ranks.index, method.device)
        else:
            mine, self._restored = self._restored[ranks.index], None
            for name, store in stores_of(method).items():
                store.load_state_dict(mine["stores"][name])
            set_streams(mine["streams"], method.device)
        self.stopwatch.start()
