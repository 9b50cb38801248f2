"""Playing an agent along each parameter of its tasks, and beyond their range."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from lightmeta.agents import Agent
from lightmeta.constraints import episode_costs
from lightmeta.data import TaskDataModule
from lightmeta.data.held_out import HeldOutTrials
from lightmeta.data.sweeps import Sweep
from lightmeta.methods import Method
from lightmeta.nn.inference.monitor_fitting import flags_along
from lightmeta.report.statistics import estimate
from lightmeta.report.trust import Row, TrustMap
from lightmeta.spec import COST, Spec, Steps
from lightmeta.storage.files import as_text, publishing, write_rows
from lightmeta.training.randomness import separate_streams

# All points together take so many times the test's trials, within these counts for each.
EFFORT, LEAST_TRIALS, MOST_TRIALS = 4, 2, 32


def map_trust(model: Method, data: TaskDataModule, *, as_trained: bool) -> TrustMap | None:
    """The map of a tested ``model``, if it acts and its tasks differ in any number."""
    if not (model.acts and (sweeps := data.sweeps())):
        return None
    points = [(sweep, value) for sweep in sweeps for value in sweep.values]
    count = min(max(EFFORT * len(model.scores["test"].task_id) // len(points), LEAST_TRIALS), MOST_TRIALS)
    rows: dict[tuple[str, Any], Row] = {}
    monitor = model.instruments().monitor
    with data.keeping_env():
        for sweep, value, trials in _played(data, model.cpu().eval().agent(), points, count):
            row = {"parameter": sweep.name, "value": value, "trials": count} | _measured(trials, data.spec)
            if monitor:
                row["out_of_range"] = (
                    flags_along(monitor, Steps.from_trials(trials)).any(1).double().mean().item()
                )
            rows[sweep.name, value] = row
        if data.baseline:
            with data.with_baseline() as (whole, baseline):
                allowed = [(sweep, value) for sweep, value in points if (sweep.name, value) in rows]
                for sweep, value, trials in _played(whole, baseline, allowed, count):
                    theirs = _measured(trials, data.spec).items()
                    rows[sweep.name, value] |= {f"baseline_{key}": number for key, number in theirs}
    refused = [(sweep.name, value) for sweep, value in points if (sweep.name, value) not in rows]
    ends = {
        sweep.name: sweep.ends for sweep in sweeps if as_trained and sweep.tasks is not data.tasks["test"]
    }
    return TrustMap([*rows.values()], ends, dict(data.spec.limits), refused) if rows else None


def _played(
    data: HeldOutTrials, agent: Agent, points: Sequence[tuple[Sweep, Any]], count: int
) -> Iterator[tuple[Sweep, Any, TensorDict]]:
    for sweep, value in points:
        tasks = sweep.at(value, count)
        try:
            with separate_streams(0, torch.device("cpu")):
                for task in tasks:
                    data.family.check_task(task)
                trials = data.trials_of(agent, tasks, data.task_seed)
        # An env may refuse a value that it was not made for in any way.
        except Exception:
            data.teardown("test")
        else:
            yield sweep, value, trials


def _measured(trials: TensorDict, spec: Spec) -> Row:
    returns = estimate((trials["reward"].double() * trials["valid"]).sum(1).numpy())
    row = dict(zip(("return", "return_low", "return_high"), map(float, returns), strict=True))
    if spec.limits:
        costs = episode_costs(trials[COST], trials["episode_start"]).mean((0, 1)).tolist()
        row |= {f"{COST}.{name}": cost for (name, _), cost in zip(spec.limits, costs, strict=True)}
    return row


def write_trust(trust: TrustMap, folder: Path) -> None:
    """``trust.csv``, and its picture."""
    # Matplotlib takes a while to import.
    from lightmeta.report.figures.trust import trust_figure

    with publishing(folder / "trust.csv") as file:
        write_rows(file, [row | {"parameter": as_text(row["parameter"])} for row in trust.rows])
    with publishing(folder / "pictures" / "trust.png", binary=True, root=folder) as file:
        trust_figure(trust).savefig(file, format="png", dpi=100)
