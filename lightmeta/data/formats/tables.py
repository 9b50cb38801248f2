"""One ``.npy`` file, alone or in a ``.npz``, as a table of steps."""

import hashlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightmeta.errors import ConfigError

CHUNK_ROWS = 1 << 16


class Table:
    """Reads rows in float32. The file is mapped for each read, so thousands of tables hold no open file.

    Args:
        path: The file. Inside a ``.npz``, as in ``steps.npz/obs.npy``, it is held in memory instead.
        time_major: Whether the array is ``(time, trials, ...)``; its rows are then taken trial by trial.

    Attributes:
        digest: A hash of its content.
    """

    def __init__(self, path: Path, *, time_major: bool | None = None) -> None:
        self.path, packed = path, path.parent.is_file()
        if not exists(path):
            raise ConfigError(f"{path} is missing.")
        try:
            if packed:
                with np.load(path.parent) as archive:
                    array = np.ascontiguousarray(archive[path.stem])
                self.digest = hashlib.sha256(array.tobytes()).hexdigest()
            else:
                self._stamp, self.digest = _stamp(path), _digest(path)
                array = np.lib.format.open_memmap(path, mode="r")
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            pickled = "object" in str(error).lower()
            cause = "it holds pickled objects" if pickled else f"it is cut short or damaged ({error})"
            remedy = "Save an array of numbers with np.save."
            raise ConfigError(f"{path} cannot be read: {cause}. {remedy}") from None
        self.time_major = array.ndim == 3 if time_major is None else time_major
        leading = 1 + self.time_major
        if array.dtype.kind not in "biuf":
            raise ConfigError(f"{path} holds {array.dtype}, but must hold real numbers.")
        if not (leading <= array.ndim <= leading + 1 and array.size):
            form = "(time, trials, size)" if self.time_major else "(steps, size)"
            raise ConfigError(f"{path} has shape {array.shape}, but must be {form} and not empty.")
        self.leading_shape = array.shape[:leading]
        self.rows, self.width = math.prod(self.leading_shape), math.prod(array.shape[leading:])
        self.dtype, shape = array.dtype, (*self.leading_shape, self.width)
        self._held = array.reshape(shape) if packed else None
        if isinstance(array, np.memmap):
            self._layout = (self.dtype, "r", array.offset, shape, "C" if array.flags.c_contiguous else "F")

    def _mapped(self) -> np.ndarray:
        if (stamp := _stamp(self.path)) != self._stamp:
            if not stamp or _digest(self.path) != self.digest:
                raise ConfigError(
                    f"{self.path} has changed while it was in use. Restore it, or start a new run."
                )
            self._stamp = stamp
        return np.memmap(str(self.path), *self._layout).view(np.ndarray)  # type: ignore[call-overload]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """``[rows, width]``."""
        array = self._mapped() if self._held is None else self._held
        index = np.divmod(rows, len(array))[::-1] if self.time_major else rows
        with np.errstate(over="ignore"):
            return array[index].astype(np.float32, copy=False)

    def chunks(self) -> Iterator[np.ndarray]:
        """Every row, a part at a time. A number that is not finite is refused."""
        for start in range(0, self.rows, CHUNK_ROWS):
            chunk = self[np.arange(start, min(start + CHUNK_ROWS, self.rows))]
            if not np.isfinite(chunk).all():
                row = start + int(np.isfinite(chunk).all(1).argmin())
                raise ConfigError(f"{self.path} has a NaN or an infinity in row {row}.")
            yield chunk

    def columns(self, indices: list[int]) -> np.ndarray:
        """Those columns of every row, ``[columns, rows]``. The whole file is checked on the way."""
        return np.concatenate([chunk[:, indices] for chunk in self.chunks()]).T

    def numbers(self) -> np.ndarray:
        """The one column, ``[rows]``."""
        if self.width != 1:
            raise ConfigError(f"{self.path} has {self.width} numbers for each step, but must have one.")
        return self.columns([0])[0]

    def flags(self) -> np.ndarray:
        if not are_flags(numbers := self.numbers()):
            raise ConfigError(f"{self.path} must hold only 0 and 1, or False and True.")
        return numbers != 0


def names_in(archive: Path) -> set[str]:
    """The names of the arrays in a ``.npz`` file."""
    try:
        with zipfile.ZipFile(archive) as opened:
            return {name.removesuffix(".npy") for name in opened.namelist()}
    except (OSError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{archive} cannot be read as a .npz file: {error}.") from None


def exists(path: Path) -> bool:
    """Whether a ``Table``'s file is there."""
    return path.stem in names_in(path.parent) if path.parent.is_file() else path.is_file()


def _stamp(path: Path) -> tuple[int, int] | None:
    """What tells cheaply that a file may have changed."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def are_flags(numbers: np.ndarray) -> bool:
    return bool(((numbers == 0) | (numbers == 1)).all())
