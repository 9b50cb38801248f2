"""What a run or a test leaves, for a caller in Python."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lightmeta.deploy.agent import DeployedAgent
from lightmeta.deploy.loading import load
from lightmeta.runs.folder import LAST


@dataclass(frozen=True)
class Run:
    """A finished run, or a test of a checkpoint.

    Attributes:
        folder: Where its files are; ``None`` for a test without ``out``.
        checkpoint: The run's ``last.ckpt``, or the one that was tested.
        result: What ``result.json`` holds.
    """

    folder: Path | None
    checkpoint: str | Path
    result: dict[str, Any] = field(repr=False)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The finished run in ``folder``."""
        folder = Path(folder).absolute()
        return cls(folder, folder / LAST, json.loads((folder / "result.json").read_bytes()))

    def agent(self, **options: Any) -> DeployedAgent:
        """What ``lightmeta.load`` gives for the checkpoint, with its ``options``."""
        return load(self.checkpoint, **options)


@dataclass(frozen=True)
class Study:
    """What ``compare``, ``benchmark`` or ``identify`` has found, and from which runs.

    Attributes:
        folder: Where the runs and ``report.html`` are.
        result: What ``comparison.json`` holds, or the rows of ``table.csv`` or ``estimates.csv``.
        runs: The seeds of each variant, by its name, or of each pair, by ``(method, env)``.
    """

    folder: Path
    result: Any
    runs: dict[Any, list[Run]] = field(repr=False)
