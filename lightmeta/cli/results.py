"""A test's scores, for the terminal and for the run folder."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table

import lightmeta
from lightmeta.data.cuts import Cuts
from lightmeta.methods import Method
from lightmeta.storage.files import publishing
from lightmeta.training.evaluation import Scores


def print_results(model: Method, references: Mapping[str, Scores], cuts: Cuts) -> None:
    if model.acts:
        _print_scores(model.scores["test"], references)
    for name, loss in model.losses["test"].items():
        print(f"Test {name}: {loss:.4g}")
    if cuts.applies:
        print(cuts.report())


def _print_scores(scores: Scores, references: Mapping[str, Scores]) -> None:
    """A table of the return in each episode of a trial, beside the references' means."""
    count, episodes = scores.returns.shape
    table = Table(title=f"Return over {count:,} test trials", title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ["episode", "mean", "std", "min", "max", *references]:
        table.add_column(heading, justify="right", overflow="fold")
    # The last column is the whole trial.
    ours, *theirs = (
        torch.column_stack([s.returns, s.returns.sum(1)]) for s in [scores, *references.values()]
    )
    for index, label in enumerate([*range(1, episodes + 1), *["trial"] * (episodes > 1)]):
        values = ours[:, index]
        numbers = [values.mean(), values.std(correction=0), values.min(), values.max()]
        numbers += [returns[:, index].mean() for returns in theirs]
        table.add_row(str(label), *(f"{number:.2f}" for number in numbers))
    Console(highlight=False).print(table)
    if (rate := scores.summary().get("success_rate")) is not None:
        print(f"Success rate: {rate:.1%}")


def write_results(
    folder: Path,
    model: Method,
    tasks: Sequence[Any],
    references: Mapping[str, Scores],
    *,
    cuts: Cuts | None = None,
    trained: Mapping[str, Any] | None = None,
) -> None:
    """Write ``tasks.csv`` and then ``result.json``, from the model's test scores if it has any.

    Args:
        trained: The checkpoint's entry, for a model that was loaded and so has counted nothing itself.
    """
    progress = trained["progress"] if trained else {"env_steps": model.env_steps, "updates": model.updates}
    phases = trained["seconds"] if trained else model.seconds_by_phase
    result = {
        "env_steps": progress["env_steps"],
        "updates": progress["updates"],
        "seconds": round(sum(phases.values()), 2),
        "seconds_by_phase": {phase: round(seconds, 2) for phase, seconds in phases.items()},
    }
    outcome: dict[str, Any] = {"returns_by_episode": [], "test_trials": 0, "references": {}}
    if scores := model.scores.get("test"):
        outcome["test_trials"] = len(scores.returns)
        outcome |= {name: value for name, value in model.summary("test").items() if name == "success_rate"}
        outcome |= {"losses": model.losses["test"]} if model.losses["test"] else {}
    if scores and model.acts:
        _write_tasks(folder, scores, tasks)
        outcome["returns_by_episode"] = scores.returns.mean(0).tolist()
        outcome["references"] = {name: each.returns.mean(0).tolist() for name, each in references.items()}
    outcome |= cuts.summary() if cuts else {}
    with publishing(folder / "result.json") as file:
        file.write(json.dumps(result | outcome | {"version": lightmeta.__version__}, indent=2) + "\n")


def _write_tasks(folder: Path, scores: Scores, tasks: Sequence[Any]) -> None:
    rows = []
    for task_id in scores.task_id.unique().tolist():
        own = Scores(*(column[scores.task_id == task_id] for column in scores))
        task = json.dumps(
            tasks[task_id], default=lambda value: np.asarray(value).tolist(), ensure_ascii=False
        )
        rows.append({"task_id": task_id, "task": task, "trials": len(own.task_id), **own.summary()})
    with publishing(folder / "tasks.csv") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
