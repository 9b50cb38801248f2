"""The checkpoint format: a Lightning checkpoint of plain data, with one entry of our own."""

import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem

from lightmeta.errors import CheckpointError, LightmetaError
from lightmeta.settings.limits import is_bounded
from lightmeta.spec import Spec
from lightmeta.storage.files import replacing
from lightmeta.storage.migrations import migrate
from lightmeta.storage.trust import own_modules, trusting

KEY = "lightmeta"
FORMAT_VERSION = 3

# The type of each entry. A list stands for any number of its one item, and ``str`` as a key for any name.
_RECIPE = {"class_path": str, "init_args": {str: object}, "omitted": [str]}
_AGENT = {
    "state_dict": {str: object},
    KEY: {
        "spec": {"episode_steps": int, "episodes_per_trial": int, "task_size": int},
        "model": _RECIPE,
        "data": dict | None,
        "progress": {"env_steps": int, "updates": int, "backlog": {str: int}},
        "seconds": {str: int | float},
    },
}
_RUN = {
    "epoch": int,
    "global_step": int,
    "loops": {"fit_loop": dict},
    "optimizer_states": [dict],
    KEY: {"ranks": [{"streams": object, "stores": {str: dict}}]},
}

# A checkpoint can name another, as ``vae_checkpoint`` does.
MOST_NESTED = 8
_nested = ContextVar("nested", default=0)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, unpickling no code, and check that it is whole and one of ours."""
    require_intact(path)
    with _open(path) as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise CheckpointError(
                f"{path} holds pickled Python objects, which lightmeta neither writes nor loads."
            ) from None
        except Exception as error:
            raise CheckpointError(f"{path} is damaged, or is not a checkpoint: {brief(error)}") from None
    check_format(checkpoint, str(path))
    return checkpoint


def _open(path: str | Path) -> IO[bytes]:
    """A local file, or one at any URL that Lightning can read."""
    try:
        files, name = get_filesystem(path), os.fspath(path)
    except (ImportError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be reached: {brief(error)}") from None
    if not files.isfile(name):
        hint = "Name a file in it, such as checkpoints/last.ckpt." if files.isdir(name) else "Check the path."
        raise CheckpointError(f"{path} is not a file. {hint}")
    return files.open(name, "rb")


def require_intact(path: str | Path) -> None:
    """Verify the archive's checksums, which torch writes but never reads."""
    with _open(path) as file:
        try:
            archive = zipfile.ZipFile(file)
            # torch compresses nothing, so its parts never outgrow the file.
            swells = sum(part.file_size for part in archive.infolist()) > 100 * file.seek(0, os.SEEK_END)
            intact = not swells and archive.testzip() is None
        except Exception:
            raise CheckpointError(
                f"{path} is cut short, or is not a checkpoint. Copy it again from its run."
            ) from None
    if not intact:
        raise CheckpointError(f"{path} is damaged: its checksums do not match. Copy it again from its run.")


def check_format(checkpoint: Any, name: str) -> None:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise CheckpointError(f"{name} was not written by lightmeta.")
    _require(checkpoint, {KEY: {"format": int}}, name)
    entry = checkpoint[KEY]
    if (version := entry["format"]) > FORMAT_VERSION:
        raise CheckpointError(
            f"{name} has format {version}, from lightmeta {entry.get('version')}; "
            f"this release reads up to format {FORMAT_VERSION}. Upgrade lightmeta."
        )
    if version < 1:
        raise CheckpointError(f"{name} is damaged: there is no format {version}.")
    _require(checkpoint, _AGENT, name)
    _require(entry["model"].get("inherited", {}), {str: object}, name, (KEY, "model", "inherited"))
    if entry["data"] is not None:
        _require(checkpoint, {KEY: {"data": _RECIPE}}, name)
    if "ranks" in entry:
        _require(checkpoint, _RUN, name)
    if not is_bounded([entry["spec"], entry["model"], entry["data"]]):
        raise CheckpointError(f"{name} is damaged: its settings are too many, or nested too deeply.")
    try:
        Spec.from_dict(entry["spec"])
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{name} is damaged: its spec cannot be read ({brief(error)}).") from None
    try:
        migrate(checkpoint, entry)
    except (ArithmeticError, KeyError, TypeError) as error:
        raise CheckpointError(f"{name} is damaged: {brief(error)}") from None


def _require(value: Any, shape: Any, name: str, place: tuple[Any, ...] = ()) -> None:
    def fault(cause: str, *keys: str) -> CheckpointError:
        return CheckpointError(f"{name} is damaged: {'.'.join(map(str, [*place, *keys]))} {cause}.")

    if not isinstance(value, type(shape) if isinstance(shape, dict | list) else shape):
        raise fault(f"cannot be of type {type(value).__name__}")
    if isinstance(shape, list):
        for index, item in enumerate(value):
            _require(item, shape[0], name, (*place, index))
    elif isinstance(shape, dict):
        entries: Any = value
        for key in entries if str in shape else shape:
            if not isinstance(key, str) or key not in entries:
                raise fault("is missing" if isinstance(key, str) else "is not a name", key)
            _require(entries[key], shape.get(str) or shape[key], name, (*place, key))


@contextmanager
def rebuilding(entry: Mapping[str, Any], trust: str | Iterable[str] = ()) -> Iterator[None]:
    """Inside, what a checkpoint's ``entry`` names may be built, if it is the user's own or in ``trust``."""
    if _nested.get() >= MOST_NESTED:
        raise CheckpointError("Checkpoints name each other in a circle.")
    token = _nested.set(_nested.get() + 1)
    try:
        with trusting(trust), trusting(own_modules(entry)):
            yield
    except LightmetaError:
        raise
    except (ArithmeticError, AttributeError, LookupError, ValueError) as error:
        raise CheckpointError(f"Its settings cannot be used: {brief(error)}") from error
    finally:
        _nested.reset(token)


def brief(error: BaseException) -> str:
    """A library's error as one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def write_checkpoint(checkpoint: dict[str, Any], path: str | Path) -> None:
    """Save atomically. If that fails, the file that was there stays as it was."""
    try:
        # Long enough for another process to finish reading the last one.
        with replacing(Path(path), binary=True, patience=30) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # torch hides a failed write behind an error of its own, raised while it closes the archive.
        hidden = isinstance(error, RuntimeError) and isinstance(error.__context__, OSError)
        cause = error.__context__ if hidden else error
        raise CheckpointError(f"Could not write {path}: {cause}. The last checkpoint is intact.") from None
