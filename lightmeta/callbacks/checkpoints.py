"""A run's ``last.ckpt`` and ``best.ckpt``."""

import math
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lightmeta.callbacks.signals import StopRequest
from lightmeta.errors import Interrupted
from lightmeta.methods import Method
from lightmeta.storage.checkpoint import read_checkpoint, write_checkpoint
from lightmeta.storage.files import is_url
from lightmeta.training.ranks import Ranks


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a local file beside its target and renames it, and reads without unpickling code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_url(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_checkpoint(checkpoint, path)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(path)


class RunCheckpoints(Checkpoint):
    """Saves the whole run as ``last.ckpt``, and the agent with the best validation return as ``best.ckpt``.

    The run is saved every ``seconds``, at its end, and when ``stop_request`` has a signal. For a model that
    does not act, the best is the one with the lowest validation loss. Under limits it is the best of those
    that keep them or, if none does, the nearest.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.best_score, self.least_excess = -math.inf, math.inf
        self.stop_request = StopRequest()
        self.is_restored = False

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "least_excess": self.least_excess}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"]
        self.least_excess = state_dict.get("least_excess", 0.0)

    def on_train_start(self, trainer: Trainer, method: Method) -> None:
        self._saved_at = time.monotonic()

    def on_train_epoch_start(self, trainer: Trainer, method: Method) -> None:
        # The method takes up its stores after every callback's on_train_start.
        self.is_restored = True

    def on_train_batch_end(self, trainer: Trainer, method: Method, *_: Any) -> None:
        due = time.monotonic() - self._saved_at >= self.seconds
        wishes = torch.tensor([self.stop_request.number, due], device=method.device)
        stop, save = Ranks(trainer.world_size).maximum(wishes).tolist()
        if stop or save:
            self._save(trainer, method, "last.ckpt")
            self._saved_at = time.monotonic()
        if stop:
            raise Interrupted(
                f"Stopped by {signal.Signals(stop).name}, and saved at {method.env_steps:,} env steps. "
                "The same command continues the run.",
                stop,
            )

    def on_validation_end(self, trainer: Trainer, method: Method) -> None:
        if trainer.sanity_checking or "val" not in method.scores:
            return
        excess, score = method.validation_excess(), method.validation_score()
        if (-excess, score) > (-self.least_excess, self.best_score) and not math.isnan(score):
            self.least_excess, self.best_score = excess, score
            self._save(trainer, method, "best.ckpt", weights_only=True)

    def on_train_end(self, trainer: Trainer, method: Method) -> None:
        try:
            method.calibrate()
        finally:
            # The checkpoint cannot hold the time of its own writing, and every result should agree with it.
            method.stop_timing()
            self._save(trainer, method, "last.ckpt")
        method.calibrate(_path(trainer, "best.ckpt"))

    def on_fit_end(self, trainer: Trainer, method: Method) -> None:
        if not self.is_restored:
            # The run had ended before, perhaps while it calibrated.
            method.calibrate()
            for name in ("last.ckpt", "best.ckpt"):
                method.calibrate(_path(trainer, name))

    def _save(self, trainer: Trainer, method: Method, name: str, *, weights_only: bool = False) -> None:
        with method.timing("saving"):
            trainer.save_checkpoint(_path(trainer, name), weights_only=weights_only)


def _path(trainer: Trainer, name: str) -> Path:
    return Path(trainer.default_root_dir, "checkpoints", name)
