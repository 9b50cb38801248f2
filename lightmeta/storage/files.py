"""Writing files, so that a crash never leaves half of one and nothing of the user's is lost."""

import csv
import hashlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lightmeta.errors import ConfigError

# The checksums of the outputs in a folder, by which an earlier output is told from a user's file.
RECORD = ".lightmeta-files"


@contextmanager
def replacing(path: Path, *, binary: bool = False, patience: float = 2) -> Iterator[IO[Any]]:
    """Open a file that takes the place of ``path`` once it is complete.

    Args:
        patience: The seconds to wait while another program has ``path`` open, which on Windows locks it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") if binary else partial.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _rename(partial, path, time.monotonic() + patience)
    finally:
        partial.unlink(missing_ok=True)


def _rename(source: Path, target: Path, deadline: float) -> None:
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                cause = f"{error.strerror}; another program may have it open"
                raise PermissionError(error.errno, cause, str(target)) from None
            time.sleep(0.1)


@contextmanager
def publishing(path: Path, *, binary: bool = False, root: Path | None = None) -> Iterator[IO[Any]]:
    """``replacing`` for an output. A file there that is no unchanged earlier output is set aside.

    Args:
        root: The folder that keeps the record; by default the file's own.
    """
    with replacing(path, binary=binary) as file:
        yield file
        if is_foreign(path, root):
            set_aside(path)
    record(path, root)


def is_foreign(path: Path, root: Path | None = None) -> bool:
    """Whether there is a file at ``path`` that lightmeta did not write, or that was changed since."""
    return path.is_file() and _entry(path) not in _entries(root or path.parent)


def record(path: Path, root: Path | None = None) -> None:
    """Note that ``path``, as it is now, may be replaced."""
    folder = root or path.parent
    if (entry := _entry(path)) not in _entries(folder):
        # Appended, so that commands which share a folder need no lock.
        with (folder / RECORD).open("ab") as file:
            file.write(entry + b"\n")


def _entry(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() + b"  " + os.fsencode(path.name)


def _entries(folder: Path) -> list[bytes]:
    return (folder / RECORD).read_bytes().splitlines() if (folder / RECORD).exists() else []


def set_aside(path: Path) -> Path:
    """Rename ``name.ext`` to ``name.kept.ext``, or to the next such name that is free."""
    names = numbered(path.with_stem(f"{path.stem}.kept"))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    print(f"Kept the earlier {path} as {kept.name}", flush=True)
    return kept


def numbered(path: Path) -> Iterator[Path]:
    """``name.ext``, ``name-2.ext``, ``name-3.ext`` and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def write_rows(file: IO[str], rows: Sequence[Mapping[str, Any]]) -> None:
    """CSV, with a column for every key of any row."""
    writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(rows)


def as_text(value: Any) -> Any:
    """A cell that stays text: a spreadsheet would run a name that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def is_url(path: str | Path) -> bool:
    return "://" in str(path)


def local_path(name: str | Path, key: str) -> Path:
    """The path that the setting ``key`` names. ``Path`` alone would make a local folder of a URL."""
    if is_url(name):
        raise ConfigError(f"{key} must be a local path, but is {name}. Write locally, and upload afterwards.")
    return Path(name).expanduser()
