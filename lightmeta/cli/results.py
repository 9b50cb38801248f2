"""A test's scores, for the terminal and for the run folder."""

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
from lightmeta.data import TaskDataModule
from lightmeta.methods import Method
from lightmeta.storage.files import publishing, write_rows
from lightmeta.training.evaluation import Scores

# The checkpoint's entry, for a model that was loaded and so has counted nothing itself.
Entry = Mapping[str, Any] | None


def report_results(
    model: Method, data: TaskDataModule, device: torch.device, folder: Path | None, trained: Entry = None
) -> None:
    """Print the test's scores beside the references', and write them if there is a ``folder``."""
    references = data.reference_scores("test", device=device)
    if folder:
        write_results(folder, model, data, references, trained)
    if model.acts:
        _print_scores(model.scores["test"], references)
    for name, loss in model.losses["test"].items():
        print(f"Test {name}: {loss:.4g}")
    if data.cuts.applies:
        print(data.cuts.report())


def _print_scores(scores: Scores, references: Mapping[str, Scores]) -> None:
    """A table of the return in each episode of a trial, beside the references' means."""
    count, episodes = scores.returns.shape
    table = Table(title=f"Return over {count:,} test trials", title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ["episode", "mean", "std", "min", "max", *references]:
        table.add_column(heading, justify="right", overflow="fold")
    # The last column is the whole trial.
    everyone = [each.returns for each in (scores, *references.values())]
    ours, *theirs = (torch.column_stack([returns, returns.sum(1)]) for returns in everyone)
    for index, label in enumerate([*range(1, episodes + 1), *["trial"] * (episodes > 1)]):
        values = ours[:, index]
        numbers = [values.mean(), values.std(correction=0), values.min(), values.max()]
        numbers += [returns[:, index].mean() for returns in theirs]
        table.add_row(str(label), *(f"{number:.2f}" for number in numbers))
    Console(highlight=False).print(table)
    if (rate := scores.summary().get("success_rate")) is not None:
        print(f"Success rate: {rate:.1%}")


def write_results(
    folder: Path, model: Method, data: TaskDataModule | None, references: Mapping[str, Scores], trained: Entry
) -> None:
    """Write ``tasks.csv`` and then ``result.json``, from the model's test scores if it has any."""
    progress = trained["progress"] if trained else {"env_steps": model.env_steps, "updates": model.updates}
    phases = trained["seconds"] if trained else model.seconds_by_phase
    result = {name: progress[name] for name in ("env_steps", "updates")}
    result["seconds"] = round(sum(phases.values()), 2)
    result["seconds_by_phase"] = {phase: round(seconds, 2) for phase, seconds in phases.items()}
    outcome: dict[str, Any] = {"returns_by_episode": [], "test_trials": 0, "references": {}}
    if scores := model.scores.get("test"):
        outcome["test_trials"] = len(scores.returns)
        outcome |= {name: value for name, value in model.summary("test").items() if name == "success_rate"}
        outcome |= {"losses": model.losses["test"]} if model.losses["test"] else {}
    if data and scores and model.acts:
        _write_tasks(folder, scores, data.tasks["test"])
        outcome["returns_by_episode"] = scores.returns.mean(0).tolist()
        outcome["references"] = {name: each.returns.mean(0).tolist() for name, each in references.items()}
    outcome |= data.cuts.summary() if data else {}
    with publishing(folder / "result.json") as file:
        file.write(json.dumps(result | outcome | {"version": lightmeta.__version__}, indent=2) + "\n")


def _write_tasks(folder: Path, scores: Scores, tasks: Sequence[Any]) -> None:
    rows = []
    for task_id in scores.task_id.unique().tolist():
        own = Scores(*(column[scores.task_id == task_id] for column in scores))
        task = json.dumps(tasks[task_id], default=lambda each: np.asarray(each).tolist(), ensure_ascii=False)
        rows.append({"task_id": task_id, "task": task, "trials": len(own.task_id), **own.summary()})
    with publishing(folder / "tasks.csv") as file:
        write_rows(file, rows)
