"""The format of results: ``results/CASE.jsonl`` has one record for each seed."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

RESULTS = Path(__file__).resolve().parent / "results"


@dataclass
class Record:
    """One seed of one case. What was not recorded is null or empty.

    Attributes:
        machine: What it was timed on.
        seconds: The wall time of its training.
        trials: How many were scored.
        score: On the case's scale. ``unscaled`` and the ``references`` are the same in the env's own units.
        measures: The case's further figures.
        pooled: Those of all its seeds together, which are the same in each record.
        curve: The env steps and the value of each validation, and ``curve_of`` what that value is.
    """

    seed: int
    machine: str | None = None
    seconds: int | None = None
    env_steps: int | None = None
    trials: int | None = None
    score: float | None = None
    unscaled: float | None = None
    references: dict[str, float] = field(default_factory=dict)
    returns_by_episode: list[float] = field(default_factory=list)
    measures: dict[str, float] = field(default_factory=dict)
    pooled: dict[str, float] = field(default_factory=dict)
    curve_of: str | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)


def read(name: str) -> list[Record]:
    """The records of a case; none if it has not been run."""
    path = RESULTS / f"{name}.jsonl"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [Record(**json.loads(line)) for line in lines]


def write(name: str, records: list[Record]) -> None:
    (path := RESULTS / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(asdict(each))}\n" for each in records), encoding="utf-8")


def normalised(value: float, references: dict[str, float]) -> float:
    """0 is task-blind, and 1 is Bayes-optimal where that is known and the oracle otherwise."""
    best = references.get("Bayes-optimal", references["oracle"])
    return (value - references["task-blind"]) / (best - references["task-blind"])
