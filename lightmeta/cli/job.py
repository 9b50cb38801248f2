"""One run in a process of its own, which tells its parent how it is going."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightmeta.callbacks import StepProgressBar
from lightmeta.cli.planning import Plan
from lightmeta.cli.results import about_rewards
from lightmeta.cli.trainers import prepare_process
from lightmeta.cli.training import train
from lightmeta.errors import STOP_SIGNALS, Interrupted, LightmetaError, TrainingError
from lightmeta.methods import Method

SECONDS_BETWEEN_NEWS = 0.5


class _Relay(StepProgressBar):
    """Sends the parent what a bar would show, as fields of its ``Job``."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._sent = pipe, 0.0

    def on_train_batch_end(self, trainer: Trainer, method: Method, *more: Any) -> None:
        super().on_train_batch_end(trainer, method, *more)
        if time.monotonic() - self._sent > SECONDS_BETWEEN_NEWS:
            self._send(trainer, method)

    def on_validation_end(self, trainer: Trainer, method: Method) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking and "val" in method.scores:
            _tell(self._pipe, {"validation": (method.env_steps, method.validation_score())})

    def on_fit_end(self, trainer: Trainer, method: Method) -> None:
        self._send(trainer, method, kind=about_rewards(method.spec) if method.acts else "")

    def _send(self, trainer: Trainer, method: Method, **more: str) -> None:
        share, status = self.status(trainer, method)
        self._sent = time.monotonic()
        if trainer.is_global_zero:
            _tell(self._pipe, {"share": share, "status": status, **more})


def work(arguments: Sequence[str], tests: bool, gpus: str | None, pipe: Connection) -> None:
    """Train, and send back the folder or the error. Only warnings and errors are shown."""
    # A terminal signals a whole group, and a second Ctrl-C, from the parent, would stop a run from saving.
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    if gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    torch.set_num_threads(1)
    # Lightning starts a run's other ranks by repeating the command line.
    sys.argv[1:] = ["fit", *arguments]
    with open(os.devnull, "w", encoding="utf-8") as sys.stdout:  # noqa: PTH123
        os.dup2(sys.stdout.fileno(), 1)
        try:
            prepare_process()
            _tell(
                pipe,
                {
                    "folder": train(Plan(arguments), [_Relay(pipe)], tests=tests, retests=False),
                    "is_done": True,
                },
            )
        except Interrupted:
            pass
        except (LightmetaError, OSError) as error:
            _tell(pipe, {"error": error})
        except Exception:
            _tell(pipe, {"error": TrainingError(traceback.format_exc())})


def _tell(pipe: Connection, news: dict[str, Any]) -> None:
    # A run whose parent has died still has to save.
    with suppress(BrokenPipeError):
        pipe.send(news)


def _stop_with_parent() -> None:
    """An orphan would go on holding its folder."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while os.getppid() == parent.pid and parent.is_alive():
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
