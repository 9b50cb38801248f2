"""Choosing a run's folder, so that the same settings continue a run and others never overwrite it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import yaml
from filelock import FileLock, Timeout
from lightning.pytorch.utilities import rank_zero_only

from lightmeta.errors import ConfigError
from lightmeta.files import replacing
from lightmeta.settings import BUDGET_KEYS, SURROUNDING_KEYS, Settings, differences

# These may change when a run continues.
FREE_KEYS = (*BUDGET_KEYS, *SURROUNDING_KEYS)


@contextmanager
def run_folder(settings: Settings, name: str, read: Callable[[Path], Settings]) -> Iterator[Path]:
    """The folder for ``settings``, with ``config.yaml`` written and other processes locked out.

    The choice depends only on what the folders hold, so every rank makes the same one.

    Args:
        settings: The resolved config.
        name: The config's name, for the default folder.
        read: Resolves a stored config, so that a key which was added since then has its default.
    """
    explicit = settings["trainer"]["default_root_dir"]
    writes = rank_zero_only.rank == 0  # type: ignore[attr-defined]
    for folder in [Path(explicit).expanduser()] if explicit else _defaults(name, settings["seed_everything"]):
        try:
            # Held briefly, so that runs which start together see each other's settings.
            with FileLock(folder / ".claim.lock") if writes else nullcontext():
                differences = _differences(folder, settings, read)
                lock = _claim(folder, settings) if writes and not differences else None
        except OSError as error:
            raise ConfigError(
                f"Cannot use {folder} as the run folder: {error.strerror}. Set --trainer.default_root_dir."
            ) from None
        if not differences:
            try:
                yield folder
            finally:
                if lock:
                    _release(folder, lock)
            return
    raise ConfigError(
        f"{folder} holds a run with other settings: {'; '.join(differences)}. "
        "Choose another --trainer.default_root_dir, or repeat that run's settings."
    )


def _defaults(name: str, seed: int) -> Iterator[Path]:
    yield Path("runs", name, f"seed-{seed}")
    for number in itertools.count(2):
        yield Path("runs", name, f"seed-{seed}-{number}")


def _claim(folder: Path, settings: Settings) -> FileLock:
    lock = FileLock(folder / ".run.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ConfigError(
            f"Another process is training in {folder}. Wait for it, or use another seed or folder."
        ) from None
    with replacing(folder / "config.yaml") as file:
        yaml.safe_dump(settings, file, sort_keys=False, allow_unicode=True)
    return lock


def _release(folder: Path, lock: FileLock) -> None:
    """Unlock the folder. A run that stopped before it had any result leaves nothing to block the next one."""
    if not _results(folder):
        (folder / "config.yaml").unlink(missing_ok=True)
    lock.release()


def _results(folder: Path) -> list[str]:
    return [name for name in ("checkpoints", "metrics.csv", "result.json") if (folder / name).exists()]


def _differences(folder: Path, settings: Settings, read: Callable[[Path], Settings]) -> list[str]:
    config, results = folder / "config.yaml", _results(folder)
    if not config.exists():
        return [f"it has {results[0]}, but no config.yaml"] if results else []
    try:
        return differences(read(config), settings, without=FREE_KEYS)
    except ConfigError as error:
        return [str(error).rstrip(".")]
