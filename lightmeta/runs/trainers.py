"""The process and the Trainer of a run."""

import importlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightmeta.callbacks.checkpoints import AtomicCheckpointIO
from lightmeta.envs.adapters.wrappers import search_working_folder
from lightmeta.errors import ConfigError
from lightmeta.runs.cluster import cluster_plugins
from lightmeta.storage.trust import trusting
from lightmeta.training.precision import require_precision

LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric")


def prepare_process() -> None:
    """Let configs name classes in the working folder, and silence Lightning's notices."""
    search_working_folder()
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)


@contextmanager
def as_command(trust: Sequence[str] = ()) -> Iterator[None]:
    """Inside, the caller's process is prepared as the command line's, but is never ended."""
    threads, levels = torch.get_num_threads(), {name: logging.getLogger(name).level for name in LOGGERS}
    prepare_process()
    # A module that was written since this process began.
    importlib.invalidate_caches()
    try:
        with trusting(trust):
            yield
    except SystemExit as stop:
        # Lightning answers Ctrl-C with an exit.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        torch.set_num_threads(threads)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def make_trainer(settings: dict[str, Any], callbacks: Sequence[Callback] = (), **overrides: Any) -> Trainer:
    """The Trainer for instantiated ``settings``, with ``callbacks`` after the user's own."""
    overrides["accelerator"] = accelerator_of(settings)
    overrides["callbacks"] = [*as_list(settings["callbacks"]), *callbacks]
    plugins = as_list(settings["plugins"])
    overrides["plugins"] = [*plugins, *cluster_plugins(settings | overrides, plugins), AtomicCheckpointIO()]
    trainer = Trainer(**settings | overrides)
    # Lightning reads this from SLURM_PROCID, even in a task that is a run of its own.
    rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]
    require_precision(trainer.precision)
    return trainer


def as_list(setting: Any) -> list[Any]:
    """The objects of a Trainer setting that can be a switch, one object or several."""
    if setting is None or isinstance(setting, bool):
        return []
    return list(setting) if isinstance(setting, list | tuple) else [setting]


def accelerator_of(settings: dict[str, Any]) -> Any:
    accelerator, devices, gpus = settings["accelerator"], settings["devices"], torch.cuda.device_count()
    if accelerator == "auto":
        # Lightning would also pick Apple's MPS, which has no float64.
        accelerator = "cuda" if gpus else "cpu"
    if accelerator in ("cuda", "gpu"):
        asked = int(devices) if str(devices).isdigit() else 1
        if asked > gpus:
            fewer = f"--trainer.devices={gpus}, or " if gpus else ""
            raise ConfigError(
                f"{asked} GPU(s) were asked for, but this machine has {gpus}. "
                f"Use {fewer}--trainer.accelerator=cpu for {asked} CPU process(es)."
            )
    return accelerator
