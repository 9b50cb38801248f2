"""One ``.npy`` file as a table of steps."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightmeta.errors import ConfigError

CHUNK_ROWS = 1 << 16


class Table:
    """Reads rows in float32. The file is mapped for each read, so thousands of tables hold no open file.

    Args:
        time_major: Whether the array is ``(time, trials, ...)``; its rows are then taken trial by trial.
    """

    def __init__(self, path: Path, *, time_major: bool | None = None) -> None:
        self.path = path
        if not path.is_file():
            raise ConfigError(f"{path} is missing.")
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, EOFError) as error:
            cause = (
                "it holds pickled objects"
                if "objects" in str(error)
                else f"it is cut short or damaged ({error})"
            )
            raise ConfigError(
                f"{path} cannot be read: {cause}. Save an array of numbers with np.save."
            ) from None
        self.time_major = array.ndim == 3 if time_major is None else time_major
        leading = 1 + self.time_major
        if array.dtype.kind not in "biuf":
            raise ConfigError(f"{path} holds {array.dtype}, but must hold real numbers.")
        if not (leading <= array.ndim <= leading + 1 and array.size):
            form = "(time, trials, size)" if self.time_major else "(steps, size)"
            raise ConfigError(f"{path} has shape {array.shape}, but must be {form} and not empty.")
        self.leading_shape = array.shape[:leading]
        self.rows, self.width = math.prod(self.leading_shape), math.prod(array.shape[leading:])
        order = "C" if array.flags.c_contiguous else "F"
        self._layout = (array.dtype, "r", array.offset, (*self.leading_shape, self.width), order)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """``[rows, width]``."""
        array = np.memmap(str(self.path), *self._layout).view(np.ndarray)  # type: ignore[call-overload]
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


def are_flags(numbers: np.ndarray) -> bool:
    return bool(((numbers == 0) | (numbers == 1)).all())
