"""From a case's runs to its records, and from those to its verdict."""

import math
from statistics import mean
from typing import Any

import numpy as np

from case import Case, Figures
from lightmeta import Run
from measures import logged, play
from procedures import Outcome
from records import Record, normalised


def records_of(case: Case, outcome: Outcome, needed: Outcome | None, machine: str) -> list[Record]:
    pooled = case.pooled(outcome.tested, needed.tested if needed else []) if case.pooled else {}
    return [
        Record(
            seed,
            machine,
            round(seconds),
            trained.result["env_steps"],
            **_scores(case, tested),
            measures=_rounded(case.measure(tested) if case.measure else {}),
            pooled=_rounded(outcome.pooled | pooled),
            **_curve(case, trained),
        )
        for seed, (trained, tested, seconds) in enumerate(zip(*outcome[:3], strict=True))
    ]


def misses(case: Case, records: list[Record]) -> list[str]:
    """A phrase for each demand of the case that its ``records`` do not meet."""
    scores = [each.score for each in records]
    met = {
        f"a mean of {case.target}": case.target is None or mean(scores) >= case.target,
        f"{case.floor} in every seed": case.floor == -math.inf or all(each >= case.floor for each in scores),
        f"{case.minutes} minutes": all((each.seconds or 0) <= 60 * case.minutes for each in records),
    }
    for key, (low, high) in (case.bounds or {}).items():
        met[f"{key} from {low} to {high}"] = all(low <= each.measures[key] <= high for each in records)
    return [demand for demand, is_met in met.items() if not is_met]


def _rounded(figures: Figures) -> Figures:
    """``compare`` has no interval where it has too little to go on."""
    return {name: round(float(value), 6) for name, value in figures.items() if value is not None}


def _counted(case: Case, by_episode: Any) -> list[Any]:
    """Those of a trial's episodes that make the score."""
    first = list(by_episode)[: case.episodes]
    return first if case.score == "trial" else first[-1:]


def _scores(case: Case, run: Run) -> dict[str, Any]:
    played = play(run, case.trials) if case.trials else None
    returns = played.returns.mean(0).tolist() if played else run.result["returns_by_episode"]
    references = {name: sum(_counted(case, each)) for name, each in run.result["references"].items()}
    value = sum(_counted(case, returns))
    if case.score == "success":
        value, references = run.result["success_rate"], {}
    elif case.score == "worst":
        value = min(played.returns[played.task_ids == each, -1].mean() for each in np.unique(played.task_ids))
    return _rounded({"score": normalised(value, references) if case.scaled else value, "unscaled": value}) | {
        "trials": case.trials or run.result["test_trials"],
        "references": _rounded(references),
        "returns_by_episode": [round(each, 3) for each in returns],
    }


def _curve(case: Case, run: Run) -> dict[str, Any]:
    if run.folder is None:
        return {}
    episodes = range(1, len(run.result["returns_by_episode"]) + 1)
    if case.score == "success":
        what, columns = "success rate", ["val/success_rate"]
    elif len(counted := _counted(case, episodes)) == len(episodes):
        what, columns = "return", ["val/return"]
    else:
        what = "return" if case.score == "trial" else "return, last episode"
        columns = [f"val/return_episode_{each}" for each in counted]
    rows = zip(*(logged(run, column) for column in columns), strict=True)
    return {
        "curve_of": what,
        "curve": [(row[0][0], round(sum(value for _, value in row), 2)) for row in rows],
    }
