"""``lightmeta.compare``."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightmeta.data import TaskDataModule
from lightmeta.errors import ConfigError
from lightmeta.report.page import write_report
from lightmeta.report.verdict import Verdict
from lightmeta.runs.configs.layers import Flag
from lightmeta.runs.configs.mappings import Config, layers_of
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.pool import run_all
from lightmeta.runs.reporting import group_in
from lightmeta.runs.run import Run, Study
from lightmeta.runs.several import SEEDS, build, seed_jobs, study_folder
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
        controls = {"memoryless": _without_memory(plan), "told": [Flag("--data.show_task", "true")]}
        plans = {name: Plan([*plan.given, *flags]) for name, flags in controls.items()}
        # Before any of them trains.
        for control in plans.values():
            build(control)
        jobs = {
            name: seed_jobs(each, plan.config.seeds or SEEDS, folder / name, name)
            for name, each in ({"adaptive": plan} | plans).items()
        }
        run_all([job for seed in zip(*jobs.values(), strict=True) for job in seed], plan)

    groups = [group_in(name, [job.folder for job in own]) for name, own in jobs.items()]
    verdict = Verdict.of(*(np.array([run.task_scores for run in group.runs]) for group in groups))
    with publishing(folder / "comparison.json") as file:
        file.write(json.dumps(verdict.to_dict(), indent=2) + "\n")
    page, *_ = write_report(groups, folder / "report.html", verdict=verdict)
    print(verdict.sentence())
    if not (verdict.gain.low > 0 or verdict.gain.high < 0):
        print(f"More seeds narrow the interval. With --seeds={verdict.seeds + 2}, only the new ones train.")
    print(jobs["adaptive"][0].kind, f"Wrote {page} and comparison.json", sep="\n")
    runs = {name: [Run.read(job.folder) for job in own] for name, own in jobs.items()}
    return Study(folder.absolute(), verdict.to_dict(), runs)


def _without_memory(plan: Plan) -> list[Flag]:
    """The flags of the control, if there can be one."""
    if plan.config.init_from:
        raise ConfigError("compare cannot use init_from: its three agents have networks of other shapes.")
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
