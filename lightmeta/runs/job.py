"""One run in a process of its own, which tells its parent how it is going."""

import importlib.util
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightmeta import internals
from lightmeta.callbacks import StepProgressBar
from lightmeta.envs.adapters.processes import is_orphan
from lightmeta.errors import STOP_SIGNALS, ConfigError, Interrupted, LightmetaError, TrainingError
from lightmeta.methods import Method
from lightmeta.runs.cluster import starts_ranks
from lightmeta.runs.configs.files import as_yaml
from lightmeta.runs.configs.layers import Layer
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.results import about_rewards
from lightmeta.runs.trainers import as_command
from lightmeta.runs.training import train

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


def work(layers: Sequence[Layer], tests: bool, gpus: str | None, trust: list[str], pipe: Connection) -> None:
    """Train, and send back the folder or the error. Only warnings and errors are shown."""
    # A terminal signals a whole group, and a second Ctrl-C, from the parent, would stop a run from saving.
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_stop_when_asked, args=(pipe,), daemon=True).start()
    if gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    torch.set_num_threads(1)
    with open(os.devnull, "w", encoding="utf-8") as sys.stdout:  # noqa: PTH123
        os.dup2(sys.stdout.fileno(), 1)
        try:
            with as_command(trust), TemporaryDirectory() as scratch:
                if starts_ranks((plan := Plan(layers)).config.trainer):
                    _command_ranks(plan, Path(scratch), trust)
                folder = train(plan, [_Relay(pipe)], tests=tests)
            _tell(pipe, {"folder": folder, "is_done": True})
        except Interrupted:
            pass
        except (LightmetaError, OSError) as error:
            _tell(pipe, {"error": error})
        except Exception:
            _tell(pipe, {"error": TrainingError(traceback.format_exc())})


def _command_ranks(plan: Plan, scratch: Path, trust: list[str]) -> None:
    """Lightning starts the other ranks by repeating this process's command, so make that our own."""
    if name := re.search(r"__main__[.:](\w+)", text := as_yaml(plan.settings)):
        raise ConfigError(f"The other devices' processes cannot import {name[1]}. Move it into a module.")
    (config := scratch / f"{plan.name}.yaml").write_text(text, encoding="utf-8")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    sys.argv[1:] = ["fit", f"--config={config}", f"--trust={','.join(trust)}"]
    sys.modules["__main__"].__spec__ = importlib.util.find_spec("lightmeta")
    internals.leave_notebook()


def _tell(pipe: Connection, news: dict[str, Any]) -> None:
    # A run whose parent has died still has to save.
    with suppress(ConnectionError):
        pipe.send(news)


def _stop_when_asked(pipe: Connection) -> None:
    """On Windows a signal from outside would kill it unsaved. An orphan would go on holding its folder."""
    with suppress(EOFError, ConnectionError):
        while not (is_orphan() or pipe.poll(0.5)):
            pass
        if pipe.poll():
            pipe.recv()
    signal.raise_signal(signal.SIGTERM)
