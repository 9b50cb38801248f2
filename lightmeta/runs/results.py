"""A test's scores, for the terminal and for the run folder."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import lightmeta
from lightmeta.callbacks.tracing import MOST_NUMBERS
from lightmeta.data import TaskDataModule
from lightmeta.data.references import Played
from lightmeta.methods import Method
from lightmeta.report.baseline import Contest
from lightmeta.report.limits import Standing, limit_entries, standings_of
from lightmeta.report.traces import Traces
from lightmeta.report.trust import TrustMap
from lightmeta.settings.entries import task_entries
from lightmeta.spec import COST, INFO, Spec
from lightmeta.storage.files import as_text, publishing, write_rows
from lightmeta.training.evaluation import Scores
from lightmeta.wording import first_few, number, writer

# The checkpoint's entry, for a model that was loaded and so has counted nothing itself.
Entry = Mapping[str, Any] | None
PRINTED_ROWS = 12


def about_rewards(spec: Spec) -> str:
    """Which kind of agent this is."""
    if spec.hide_reward:
        return "This agent never reads rewards, so it needs none when it is deployed."
    return "This agent must be given rewards when it is deployed. With --data.hide_reward=true it needs none."


def report_results(
    model: Method,
    data: TaskDataModule,
    traces: Traces | None,
    folder: Path | None,
    trained: Entry = None,
    *,
    as_trained: bool = True,
) -> dict[str, Any]:
    """Print the test's scores beside the references', write them if there is a ``folder``, and give them.

    Args:
        as_trained: Whether ``data``'s training tasks are those that the model had.
    """
    references = data.reference_scores("test", device=model.trainer.strategy.root_device)
    result = write_results(folder, model, data, references, traces, trained, as_trained=as_trained)
    for standing in standings_of([result]):
        print(standing.sentence())
    if model.acts:
        _print_scores(model.scores["test"], references)
    if traces:
        estimates = {name: each["trial"] for name, each in traces.estimate_summary().items()}
        _print_rows("The task estimate, after a trial", estimates)
        theirs = {name: {"baseline's mean": value} for name, value in result.get("baseline_info", {}).items()}
        blank = {"baseline's mean": None} if theirs else {}
        infos = {name: row | theirs.get(name, blank) for name, row in traces.info_summary().items()}
        _print_rows("The env's info", infos)
    if "out_of_range" in result:
        print(f"The agent raised out_of_range in {result['out_of_range']:.0%} of the test trials.")
    for name, loss in model.losses["test"].items():
        print(f"Test {name}: {number(loss)}")
    if data.tests_on_training_list:
        print("These scores are of the listed training tasks. For others, set data.test_tasks or test_vary.")
    if data.cuts.applies:
        print(data.cuts.report())
    return result


def print_verdicts(result: Mapping[str, Any], contest: Contest | None) -> None:
    """The last words on a test. A gain that broke a limit is none, so that is said again before it."""
    for standing in standings_of([result]):
        if standing.broken:
            print(standing.sentence())
    if contest:
        print(contest.sentences())


def _has_sampled_tasks(data: TaskDataModule) -> bool:
    return data.samples_test_tasks and len(data.tasks["test"]) > 1


def _standings(model: Method, data: TaskDataModule, baseline: Played | None) -> Iterator[Standing]:
    ids = model.scores["test"].task_id
    for name, limit in data.spec.limits:
        costs = model.costs["test"][name]
        if _has_sampled_tasks(data):
            costs = torch.stack([costs[ids == each].mean() for each in ids.unique()])
        yield Standing.of_agent(name, limit, costs.numpy(), baseline and baseline.costs[name].mean().item())


def baseline_contest(model: Method, data: TaskDataModule | None) -> Contest | None:
    """The tested agent against the baseline. The draws are the tasks if sampled, or else the trials."""
    ours = model.scores.get("test")
    if not (data and ours and model.acts and (played := data.baseline_trials(model.device))):
        return None
    if _has_sampled_tasks(data):
        (ids, agent), (_, baseline) = ours.by_task(), played.scores.by_task()
    else:
        ids, agent, baseline = ours.task_id.tolist(), ours.returns, played.scores.returns
    tasks = [task_entries(data.tasks["test"][each]) for each in ids]
    return Contest.of_agent(agent.sum(1).numpy(), baseline.sum(1).numpy(), tasks)


def print_trust(trust: TrustMap) -> None:
    _print_rows(
        f"Where to trust the agent, by {trust.rows[0]['trials']} trials at each value", trust.summary()
    )
    if trust.refused:
        print(f"The env did not run {first_few([f'{name}={value}' for name, value in trust.refused])}.")


def _cell(value: float | str | None) -> str:
    return "" if value is None else value if isinstance(value, str) else f"{value:.3g}"


def _print_rows(title: str, rows: Mapping[str, Mapping[str, float | str | None]]) -> None:
    if not rows:
        return
    more = f"And {len(rows) - PRINTED_ROWS} more" if len(rows) > PRINTED_ROWS else None
    table = Table(
        title=title, caption=more, title_justify="left", caption_justify="left", box=box.SIMPLE_HEAD
    )
    for heading in ["", *next(iter(rows.values()))]:
        table.add_column(heading.replace("_", " "), justify="right", overflow="fold")
    for name, row in islice(rows.items(), PRINTED_ROWS):
        table.add_row(Text(name), *map(_cell, row.values()))
    Console(highlight=False).print(table)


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
        table.add_row(str(label), *map(writer(map(float, numbers), decimals=2), map(float, numbers)))
    Console(highlight=False).print(table)
    if (rate := scores.summary().get("success_rate")) is not None:
        print(f"Success rate: {rate:.1%}")


def write_results(
    folder: Path | None,
    model: Method,
    data: TaskDataModule | None,
    references: Mapping[str, Scores],
    traces: Traces | None,
    trained: Entry,
    *,
    as_trained: bool = True,
) -> dict[str, Any]:
    """What ``result.json`` holds. With a ``folder``, write the tables there, and then that."""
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
    played = data.baseline_trials(model.device) if data and scores and model.acts else None
    if data and scores and model.acts:
        if folder:
            _write_tasks(folder, scores, model.costs["test"], data.tasks["test"], played and played.scores)
        outcome = limit_entries([*_standings(model, data, played)]) | outcome
        outcome["returns_by_episode"] = scores.returns.mean(0).tolist()
        outcome["references"] = {name: each.returns.mean(0).tolist() for name, each in references.items()}
    if played and (contest := baseline_contest(model, data)):
        outcome |= contest.to_dict() | {"behind_baseline": contest.behind}
        outcome["sampled_tasks"] = bool(data and data.samples_test_tasks)
        outcome["baseline_info"] = {name.removeprefix(INFO): value for name, value in played.info.items()}
    if traces:
        if folder:
            _write_steps(folder, traces, played)
        if folder and traces.signals:
            _write_columns(folder / "traces.csv", traces.trace_columns())
        summaries = {"task_estimate": traces.estimate_summary(), "info": traces.info_summary()}
        outcome |= {name: summary for name, summary in summaries.items() if summary}
        if traces.out_of_range is not None:
            outcome["out_of_range"] = float(traces.out_of_range.any(1).mean())
    if data:
        outcome |= data.cuts.summary()
        outcome |= {"training_range": _ranges(data.training_examples())} if as_trained else {}
    if data and trained:
        # Without a config.yaml, this tells the report what was tested, and on what.
        outcome["settings"] = {"model": model.recipe(), "data": data.recipe()["init_args"]}
        outcome["checkpoint"] = trained["path"]
    text = json.dumps(result | outcome | {"version": lightmeta.__version__}, indent=2, default=repr)
    if folder:
        with publishing(folder / "result.json") as file:
            file.write(text + "\n")
    return json.loads(text)


def _write_tasks(
    folder: Path,
    scores: Scores,
    costs: Mapping[str, torch.Tensor],
    tasks: Sequence[Any],
    baseline: Scores | None,
) -> None:
    rows = []
    for task_id in scores.task_id.unique().tolist():
        own = Scores(*(column[scores.task_id == task_id] for column in scores))
        task = json.dumps(tasks[task_id], default=lambda each: np.asarray(each).tolist(), ensure_ascii=False)
        row = {"task_id": task_id, "task": task, "trials": len(own.task_id), **own.summary()}
        row |= {
            f"{COST}.{name}": each[scores.task_id == task_id].mean().item() for name, each in costs.items()
        }
        if baseline:
            row["baseline_return"] = baseline.returns[baseline.task_id == task_id].sum(1).mean().item()
        for name, value in task_entries(tasks[task_id]).items():
            row[f"task.{name}" if name in row else as_text(name)] = as_text(value)
        rows.append(row)
    with publishing(folder / "tasks.csv") as file:
        write_rows(file, rows)


def _write_steps(folder: Path, traces: Traces, baseline: Played | None) -> None:
    columns = traces.step_columns()
    if baseline:
        rewards, steps = baseline.rewards.numpy(), len(columns["step"])
        columns["baseline_reward"] = np.pad(rewards, (0, steps))[:steps]
    _write_columns(folder / "steps.csv", columns)


def _ranges(tasks: Sequence[Any]) -> dict[str, list[float]]:
    """The least and the greatest value of each number that differs between ``tasks``, up to a few."""
    rows = [dict(islice(task_entries(task).items(), MOST_NUMBERS)) for task in tasks]
    columns = {
        name: [row[name] for row in rows if isinstance(row.get(name), int | float)] for name in rows[0]
    }
    return {name: [min(values), max(values)] for name, values in columns.items() if len({*values}) > 1}


def _write_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    with publishing(path) as file:
        csv.writer(file, lineterminator="\n").writerow(columns)
        np.savetxt(file, np.column_stack([*columns.values()]), "%.8g", ",")
