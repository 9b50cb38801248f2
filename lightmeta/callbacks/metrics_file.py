"""A run's ``metrics.csv``."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightmeta.errors import TrainingError
from lightmeta.storage.files import numbered, replacing, write_rows
from lightmeta.storage.tables import read_rows


class MetricsFile(Logger):
    """One row for each logged count of environment steps, in one file that carries on across resumes.

    Args:
        env_steps: Gives the current count. Lightning's own step, which ``self.log`` passes, counts batches.
    """

    name = "metrics"
    version = ""

    def __init__(self, env_steps: Callable[[], int]) -> None:
        super().__init__()
        self._env_steps = env_steps
        self._path: Path | None = None
        self._rows: list[dict[str, Any]] = []
        self._unsaved = False

    @property
    def save_dir(self) -> str | None:
        return str(self._path.parent) if self._path else None

    def open(self, path: Path) -> None:
        """Write to ``path``, after the rows that it has."""
        self._path = path
        if path.exists():
            rows = sorted(read_rows(path, "env_steps"), key=itemgetter("env_steps"))
            self._rows = [row | {"env_steps": int(row["env_steps"])} for row in rows]

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if any(name.startswith("test/") for name in metrics):
            return  # Curves are for choosing settings, so the test tasks stay out of them.
        env_steps = self._env_steps()
        # A run that was killed logged past its checkpoint, and is now repeating those steps.
        while self._rows and self._rows[-1]["env_steps"] > env_steps:
            self._rows.pop()
        if not self._rows or self._rows[-1]["env_steps"] < env_steps:
            self._rows.append({"env_steps": env_steps})
        for name, value in metrics.items():
            self._rows[-1][name] = value if isinstance(value, int) else f"{float(value):.7g}"
        self._unsaved = True

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass

    @rank_zero_only
    def save(self) -> None:
        if not (self._path and self._unsaved):
            return
        # On Windows a spreadsheet locks the file. The rows wait here, and the next save writes them all.
        with suppress(PermissionError):
            self._write(self._path)

    @rank_zero_only
    def close(self) -> None:
        """Write the rows that still wait, beside the file if it is locked."""
        self.save()
        if self._path and self._unsaved:
            self._write(spare := next(path for path in numbered(self._path) if not path.exists()))
            print(f"{self._path} is open in another program, so the latest rows are in {spare.name}")

    def _write(self, path: Path) -> None:
        try:
            with replacing(path, patience=0) as file:
                write_rows(file, self._rows)
        except PermissionError:
            raise
        except OSError as error:
            self._unsaved = False
            raise TrainingError(f"Could not write {path}: {error.strerror}.") from None
        self._unsaved = False
