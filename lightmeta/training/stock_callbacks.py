"""Serving Lightning's callbacks that take a training step for one update."""

import warnings
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightmeta import internals

Kind = TypeVar("Kind")


def callbacks_of(trainer: Trainer, kind: type[Kind]) -> list[Kind]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]  # type: ignore[attr-defined]


def updates_before_next_limit(trainer: Trainer, most: int) -> int:
    """How many updates a training step may make, so that it ends where ``global_step`` is awaited."""
    done = trainer.global_step
    intervals = filter(None, map(internals.saving_steps, callbacks_of(trainer, ModelCheckpoint)))
    limits = [interval - done % interval for interval in intervals]
    return min(most, *limits, trainer.max_steps - done if trainer.max_steps >= 0 else most)


def quieten_checkpoints(trainer: Trainer) -> None:
    if any(map(internals.saving_steps, callbacks_of(trainer, ModelCheckpoint))):
        # It warns that it saves the weights after the update, which is what a resume needs.
        warnings.filterwarnings("ignore", message="Using ModelCheckpoint with manual optimization")


def save_by_time(trainer: Trainer, *batch_end: Any) -> None:
    """``ModelCheckpoint`` looks at its clock only under automatic optimization."""
    method = trainer.lightning_module
    for callback in filter(internals.saves_by_time, callbacks_of(trainer, ModelCheckpoint)):
        method.automatic_optimization = True
        try:
            callback.on_train_batch_end(trainer, method, *batch_end)
        finally:
            method.automatic_optimization = False
