"""``lightmeta compare``."""

import argparse
import json
from collections.abc import Sequence

import numpy as np

from lightmeta.cli.config_files import read_config
from lightmeta.cli.fit import seed_jobs
from lightmeta.cli.planning import Plan
from lightmeta.cli.pool import run_all
from lightmeta.cli.several import build, command_parser, read_command
from lightmeta.data import TaskDataModule
from lightmeta.errors import ConfigError
from lightmeta.report.page import write_report
from lightmeta.report.runs import Group, read_run
from lightmeta.report.verdict import Verdict
from lightmeta.storage.files import publishing

SEEDS = 3


def make_parser() -> argparse.ArgumentParser:
    description = "Train one learner with memory, without, and told its task. The same command continues."
    parser = command_parser("compare", description)
    parser.add_argument("--seeds", type=int, help=f"The seeds of each of the three; {SEEDS} by default.")
    return parser


def run(arguments: Sequence[str]) -> None:
    options, rest, plan = read_command(make_parser(), arguments)
    seeds = (
        Plan([*rest, f"--seeds={options.seeds}"]).config.seeds
        if options.seeds is not None
        else plan.config.seeds
    )
    variants = {"adaptive": [], "memoryless": _without_memory(plan), "told": ["--data.show_task=true"]}
    # Before any of them trains.
    for flags in list(variants.values())[1:]:
        build(Plan([*rest, *flags]))
    jobs = {
        name: seed_jobs([*rest, *flags], plan, seeds or SEEDS, options.out / name, name)
        for name, flags in variants.items()
    }
    run_all([job for seed in zip(*jobs.values(), strict=True) for job in seed], plan)

    groups = [
        Group(name, [read_run(job.folder, read_config(job.folder / "config.yaml")) for job in own])
        for name, own in jobs.items()
    ]
    verdict = Verdict.of(*(np.array([run.task_scores for run in group.runs]) for group in groups))
    with publishing(options.out / "comparison.json") as file:
        file.write(json.dumps(verdict.to_dict(), indent=2) + "\n")
    page, *_ = write_report(groups, options.out / "report.html", verdict=verdict)
    print(verdict.sentence())
    if not (verdict.gain.low > 0 or verdict.gain.high < 0):
        print(f"More seeds narrow the interval. With --seeds={verdict.seeds + 2}, only the new ones train.")
    print(jobs["adaptive"][0].kind, f"Wrote {page} and comparison.json", sep="\n")


def _without_memory(plan: Plan) -> list[str]:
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
    return [f"--model.{key}={value}" for key, value in built.model.without_memory.items()]
