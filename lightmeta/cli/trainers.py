"""A Trainer as the command line sets it up."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightmeta.callbacks.checkpoints import AtomicCheckpointIO
from lightmeta.cli.cluster import cluster_plugins
from lightmeta.envs.adapters.wrappers import search_working_folder
from lightmeta.errors import ConfigError
from lightmeta.training.optimization import require_precision


def prepare_process() -> None:
    """Let configs name classes in the working folder, and silence Lightning's notices."""
    search_working_folder()
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def make_trainer(settings: dict[str, Any], callbacks: Sequence[Callback] = (), **overrides: Any) -> Trainer:
    """The Trainer for instantiated ``settings``, with ``callbacks`` after the user's own."""
    overrides["accelerator"] = _accelerator(settings["accelerator"], settings["devices"])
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


def _accelerator(accelerator: Any, devices: Any) -> Any:
    gpus = torch.cuda.device_count()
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
