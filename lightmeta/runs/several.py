"""What the commands that make several runs of one config share."""

from pathlib import Path
from typing import Any

import torch

from lightmeta.errors import ConfigError
from lightmeta.runs.configs.layers import Flag, Layer
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.pool import Job
from lightmeta.storage.files import local_path

SEEDS = 3


def study_folder(out: str | Path) -> Path:
    """The folder above the runs."""
    folder = local_path(out, "--out")
    if folder.is_file() or (folder / "checkpoints").exists():
        raise ConfigError(f"--out {folder} is a file or a run's own folder. Name another.")
    return folder


def in_folder(folder: str | Path) -> Layer:
    return Flag("--trainer.default_root_dir", str(folder))


def seed_jobs(plan: Plan, count: int, root: Path | None, label: str = "") -> list[Job]:
    """A run for each of ``count`` seeds, in ``root`` or else in the default folder."""
    jobs = []
    for seed in range(plan.config.seed_everything, plan.config.seed_everything + count):
        own = [*plan.given, Flag("--seeds", "null"), Flag("--seed_everything", str(seed))]
        job = Job(f"{label} seed {seed}".lstrip(), own)
        if root:
            job.folder = root / f"seed-{seed}"
            job.layers = [*own, in_folder(job.folder)]
        jobs.append(job)
    return jobs


def build(plan: Plan) -> Any:
    """The plan's ``model`` and ``data``, to refuse a bad setting before any run starts. The env is closed."""
    # A process that has used a pool of threads cannot fork runs that use one.
    torch.set_num_threads(1)
    built = plan.build()
    built.data.teardown("fit")
    return built
