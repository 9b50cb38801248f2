"""``lightmeta.compare``."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightmeta.data import TaskDataModule
from lightmeta.errors import ConfigError
from lightmeta.methods.controllers import is_controller
from lightmeta.report.limits import limit_entries
from lightmeta.report.page import write_report
from lightmeta.report.verdict import Verdict
from lightmeta.runs.configs.files import read_config
from lightmeta.runs.configs.layers import Flag
from lightmeta.runs.configs.mappings import Config, layers_of
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.folder import CONFIG
from lightmeta.runs.pool import Job, run_all
from lightmeta.runs.reporting import group_in, print_limits
from lightmeta.runs.run import Run, Study
from lightmeta.runs.several import SEEDS, build, in_folder, seed_jobs, study_folder
from lightmeta.runs.trainers import as_command
from lightmeta.storage.files import publishing


def compare(
    *configs: Config, out: str | Path | None = None, trust: Sequence[str] = (), **settings: Any
) -> Study:
    """Train one learner with memory, without, and told its task, and say whether adapting paid.

    It takes what ``fit`` takes, with 3 ``seeds`` by default. The same call again continues.
    """
    with as_command(trust):
        plan = Plan(layers_of(configs, settings))
        folder = study_folder(out or plan.config.trainer.default_root_dir or f"runs/{plan.name}-compare")
        # No run is in that folder itself, so this is planned for the budget that is asked for now.
        plan = Plan([*plan.given, in_folder(folder)])
        controls = {"memoryless": _without_memory(plan), "told": [Flag("--data.show_task", "true")]}
        plans = {name: Plan([*plan.given, *flags]) for name, flags in controls.items()}
        # Before any of them trains.
        _, told = map(build, plans.values())
        jobs = {
            name: seed_jobs(each, plan.config.seeds or SEEDS, folder / name, name)
            for name, each in ({"adaptive": plan} | plans).items()
        }
        queue = [job for seed in zip(*jobs.values(), strict=True) for job in seed]
        _require_one_plan(queue, plan)
        run_all(queue, plan)

    groups = [group_in(name, [job.folder for job in own]) for name, own in jobs.items()]
    if odd := [run for group in groups for run in group.runs if run.tasks != groups[0].runs[0].tasks]:
        raise ConfigError(
            f"{odd[0].folder} was tested on other tasks than {groups[0].runs[0].folder}, as an earlier "
            "release chose them. Choose another --out."
        )
    scores = (np.array([run.task_scores for run in group.runs]) for group in groups)
    verdict = Verdict.of(*scores, sampled=told.data.samples_test_tasks)
    verdict = verdict._replace(contest=groups[0].contest(sampled=told.data.samples_test_tasks))
    result = limit_entries(groups[0].standings) | verdict.to_dict()
    with publishing(folder / "comparison.json") as file:
        file.write(json.dumps(result, indent=2) + "\n")
    page, *_ = write_report(groups, folder / "report.html", verdict=verdict)
    print_limits(groups)
    print(verdict.sentence(), *[verdict.contest.sentences()] if verdict.contest else [], sep="\n")
    print(jobs["adaptive"][0].kind, f"Wrote {page} and comparison.json", sep="\n")
    runs = {name: [Run.read(job.folder) for job in own] for name, own in jobs.items()}
    return Study(folder.absolute(), result, runs)


def _require_one_plan(jobs: Sequence[Job], plan: Plan) -> None:
    """A run that has begun keeps its first plan. A new one would not."""
    now = plan.settings["planned_steps"]
    configs = [job.folder / CONFIG for job in jobs]
    plans = {
        path.parent: read_config(path).get("planned_steps") if path.is_file() else now for path in configs
    }
    if len({*plans.values()}) > 1:
        folder = next(folder for folder in plans if plans[folder] != now)
        steps = plans[folder] or "its config's total_steps"
        raise ConfigError(
            f"{folder} was planned for another budget, so the runs would differ in more than their memory. "
            f"Choose another --out, or set planned_steps to {steps}."
        )


def _without_memory(plan: Plan) -> list[Flag]:
    """The flags of the control, if there can be one."""
    if plan.config.init_from and not is_controller(plan.config.init_from):
        raise ConfigError(
            "compare cannot use init_from a checkpoint: its three agents have networks of other shapes."
        )
    built = build(plan)
    if not isinstance(built.data, TaskDataModule):
        raise ConfigError("compare trains in a simulator, and not on logs. Set data.env, and no data.path.")
    if not built.data.spec.has_tasks:
        raise ConfigError("compare needs tasks to adapt to, but this env has one. Set data.vary.")
    if plan.config.data.init_args.get("show_task"):
        raise ConfigError("compare sets data.show_task itself, for one of its three agents. Leave it out.")
    if not built.model.without_memory:
        raise ConfigError(
            f"compare must train with a memory and without, which {type(built.model).__name__} cannot. "
            "Use default.yaml, or set without_memory on your own class."
        )
    return [Flag(f"--model.{key}", value) for key, value in built.model.without_memory.items()]
