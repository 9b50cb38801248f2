"""Which of a cluster's processes belong to one run."""

import os
from typing import Any

import torch
from lightning.fabric.plugins import environments

from lightmeta.errors import ConfigError


def cluster_plugins(settings: dict[str, Any], plugins: list[Any]) -> list[Any]:
    """The environment for a run that starts its own processes, in a list; otherwise none.

    Left alone, Lightning takes all of a SLURM job's tasks for the ranks of one run, whatever ``devices`` is.
    """
    chosen = [*plugins, getattr(settings["strategy"], "cluster_environment", None)]
    is_elastic = environments.TorchElasticEnvironment.detect()
    if any(isinstance(each, environments.ClusterEnvironment) for each in chosen) or is_elastic:
        return []
    nodes, devices = settings["num_nodes"], device_count(settings["accelerator"], settings["devices"])
    # Lightning's own sign that SLURM is not to manage the processes.
    by_hand = os.getenv("SLURM_JOB_NAME") in ("bash", "interactive")
    tasks = None if by_hand else os.getenv("SLURM_NTASKS")
    if nodes == 1 and (devices == 1 or tasks == "1"):
        return [environments.LightningEnvironment()]
    if tasks and (int(tasks) != nodes * devices or "SLURM_NTASKS_PER_NODE" not in os.environ):
        raise ConfigError(
            f"devices is {devices} on each of {nodes} node(s), but SLURM has {tasks} task(s). "
            f"Ask it for --nodes={nodes} --ntasks-per-node={devices}."
        )
    return []


def starts_ranks(trainer: Any) -> bool:
    """Whether Lightning would start more processes for these settings, and no cluster has done so."""
    accelerator = (
        "cuda" if trainer.accelerator == "auto" and torch.cuda.device_count() else trainer.accelerator
    )
    is_rank = "LOCAL_RANK" in os.environ or int(os.getenv("SLURM_NTASKS", "1")) > 1
    return device_count(accelerator, trainer.devices) > 1 and not is_rank


def device_count(accelerator: Any, devices: Any) -> int:
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len(devices.strip(" ,").split(","))
    if str(devices).isdigit():
        return int(devices)
    return torch.cuda.device_count() if accelerator in ("cuda", "gpu") else 1
