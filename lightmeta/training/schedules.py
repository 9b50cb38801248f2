"""Learning rates: their decay, a user's schedulers, and their way into a captured update."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightmeta import internals
from lightmeta.errors import ConfigError

# Where a decaying rate ends, as a share of its peak. Above 0, so that an extended run still learns.
FINAL_RATE = 0.05


def decay_rates(optimizers: Iterable[Optimizer], progress: float) -> None:
    """Set each rate on a line from its peak, at ``progress`` 0, to its floor, from 1 on."""
    share = 1 - (1 - FINAL_RATE) * min(progress, 1)
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        peak = group.setdefault("peak_lr", float(group["lr"]))
        if "decay_share" in group and group["lr"] != group["decay_share"] * peak:
            # A callback has set the rate, and it decays from there.
            peak = group["peak_lr"] = float(group["lr"]) / group["decay_share"]
        group["lr"], group["decay_share"] = share * peak, share


class DeviceRates:
    """Stands tensors in for fused Adam's rates during updates, since a capture would freeze a float.

    Callbacks, schedulers and checkpoints see floats, as they do without capture.
    """

    def __init__(self) -> None:
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self._lent: list[tuple[dict[str, Any], Tensor, float]] = []

    def lend(self, optimizers: Iterable[Optimizer], device: torch.device) -> None:
        for number, optimizer in enumerate(optimizers):
            for place, group in enumerate(optimizer.param_groups):
                if group.get("fused") and isinstance(optimizer, torch.optim.Adam):
                    if (number, place) not in self._tensors:
                        self._tensors[number, place] = torch.zeros((), device=device)
                    rate, tensor = float(group["lr"]), self._tensors[number, place]
                    group["lr"] = tensor.fill_(rate)
                    self._lent.append((group, tensor, rate))

    def take_back(self, *, may_have_changed: bool) -> None:
        for group, tensor, rate in self._lent:
            if group["lr"] is tensor:
                group["lr"] = float(tensor) if may_have_changed and tensor != rate else rate
        self._lent.clear()


class Schedulers:
    """Steps the schedulers of ``configure_optimizers``, which Lightning leaves to a manual optimization."""

    def __init__(self, trainer: Trainer) -> None:
        # Where each scheduler was left, and whether by us.
        self._left = {
            each.scheduler: (_position(each.scheduler), False) for each in trainer.lr_scheduler_configs
        }

    def step(self, trainer: Trainer, interval: str, count: int) -> None:
        """Step those that are due once ``count`` updates or epochs are over."""
        for config in trainer.lr_scheduler_configs:
            if config.interval != interval or count % config.frequency:
                continue
            scheduler = config.scheduler
            position, ours = self._left.get(scheduler, (_position(scheduler), False))
            if position == _position(scheduler):
                internals.call_module(trainer, "lr_scheduler_step", scheduler, None)
                self._left[scheduler] = _position(scheduler), True
            elif ours:
                raise ConfigError(
                    f"{type(scheduler).__name__} is stepped twice, because a method steps the schedulers of "
                    "configure_optimizers itself. Remove your call of step()."
                )


def _position(scheduler: object) -> object:
    return getattr(scheduler, "last_epoch", None)
