"""The checkpoint format: a Lightning checkpoint of plain data, with one entry of our own."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from lightmeta.errors import CheckpointError
from lightmeta.files import replacing
from lightmeta.migrations import migrate

KEY = "lightmeta"
FORMAT_VERSION = 2


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, unpickling no code, and check that it is one of ours."""
    path = Path(path)
    if not path.is_file():
        hint = "Name a file in it, such as checkpoints/last.ckpt." if path.is_dir() else "Check the path."
        raise CheckpointError(f"{path} is not a file. {hint}")
    if not zipfile.is_zipfile(path):
        raise CheckpointError(f"{path} is cut short, or is not a checkpoint. Copy it again from its run.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds pickled Python objects, which lightmeta neither writes nor loads."
        ) from None
    except RuntimeError as error:
        raise CheckpointError(f"{path} is damaged, or is not a checkpoint: {error}") from None
    check_format(checkpoint, str(path))
    return checkpoint


def check_format(checkpoint: Any, name: str) -> None:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise CheckpointError(f"{name} was not written by lightmeta.")
    if (version := checkpoint[KEY]["format"]) > FORMAT_VERSION:
        raise CheckpointError(
            f"{name} has format {version}, from lightmeta {checkpoint[KEY].get('version')}; "
            f"this release reads up to format {FORMAT_VERSION}. Upgrade lightmeta."
        )
    migrate(checkpoint, checkpoint[KEY])


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    """Save atomically. If that fails, the file that was there stays as it was."""
    try:
        with replacing(Path(path), binary=True) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # torch hides a failed write behind an error of its own, raised while it closes the archive.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(f"Could not write {path}: {cause}. The last checkpoint is intact.") from None
