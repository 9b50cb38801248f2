"""A dataset from an agent for each task, behind ``lightmeta collect``."""

import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Trainer, seed_everything

from lightmeta import internals
from lightmeta.callbacks import StepBudget, StepProgressBar
from lightmeta.catalog import FAMILIES
from lightmeta.data import TaskDataModule
from lightmeta.data.collection import join_trials
from lightmeta.data.formats.writing import collecting, folder_names, write_task
from lightmeta.envs.adapters.parameters import constructor_arguments
from lightmeta.envs.tasks import Task
from lightmeta.runs.collecting.histories import Histories
from lightmeta.runs.collecting.task_agents import TaskAgents
from lightmeta.runs.configs.free_form import with_held
from lightmeta.runs.configs.layers import Layer, drop_other_families
from lightmeta.runs.configs.parsing import Parser, blaming, make_parser, parse
from lightmeta.runs.trainers import prepare_process
from lightmeta.settings import checks
from lightmeta.training.evaluation import score
from lightmeta.wording import number

# As many as BOReL has, for a family whose default is a fresh task in every trial.
FRESH_TASKS = 80
COUNTS = ("steps_per_task", "trials_at_once", "tasks_at_once")


def collecting_parser() -> Parser:
    description = "Train an agent for each training task, and write all that it did as a dataset."
    parser = make_parser("collect", description, trainer=False)
    add = parser.add_argument
    add("--out", type=str, required=True, help="The dataset's folder.")
    add("--seed_everything", type=int, default=0, help="The agents' seed.")
    add("--steps_per_task", type=int, default=30_000, help="Each agent's budget in env steps.")
    add("--trials_at_once", type=int, default=4, help="The trials of each task between rounds of updates.")
    meaning = "The agents that train as one model. An interrupted collection redoes one such group."
    add("--tasks_at_once", type=int, default=128, help=meaning)
    add("--replayed_trials", type=int, default=40, help="The trials that other agents play in each task.")
    add("--random_starts", type=bool, default=True, help="Start anywhere, if a built-in family offers that.")
    add("--cpu_threads", type=int | None, help="torch's threads.")
    parser.add_class_arguments(TaskAgents, "agent", skip={"spec", "tasks", "capacity"}, instantiate=False)
    parser.add_class_arguments(TaskDataModule, "data", fail_untyped=False, instantiate=False)
    return parser


def collect(layers: Sequence[Layer]) -> None:
    prepare_process()
    drop_other_families(layers)
    parser = collecting_parser()
    config = parse(parser, layers)
    with blaming(layers):
        checks.positive(cpu_threads=config.cpu_threads, **{name: config[name] for name in COUNTS})
        checks.non_negative(seed_everything=config.seed_everything, replayed_trials=config.replayed_trials)
        data = _family(config, with_held(config.data.as_dict(), parser.held))
        _agents(config, data, 1)
    if config.cpu_threads:
        torch.set_num_threads(config.cpu_threads)
    rng = np.random.default_rng([data.task_seed, 0])
    tasks = data.tasks["train"] or [data.sample_task(rng) for _ in range(FRESH_TASKS)]
    out = Path(config.out).expanduser()
    folders = [out / name for name in folder_names(tasks, config.seed_everything)]
    settings = parser.settings(config)
    del settings["out"], settings["cpu_threads"], settings["data"]["workers"]
    with collecting(out, settings, data.spec):
        # Even groups, because an agent alone has no other to replay.
        for part in np.array_split(np.arange(len(tasks)), math.ceil(len(tasks) / config.tasks_at_once)):
            group = slice(part[0], part[-1] + 1)
            if not all(folder.exists() for folder in folders[group]):
                print(f"Training the agents of tasks {group.start + 1} to {group.stop}", flush=True)
                seed = np.random.SeedSequence([config.seed_everything, group.start]).generate_state(1)
                seed_everything(int(seed[0]), verbose=False)
                _collect_group(config, data, tasks[group], folders[group])
    print(f"The dataset of {len(tasks)} task(s) is in {out}")


def _family(config: Namespace, settings: dict[str, Any]) -> TaskDataModule:
    data = TaskDataModule(**settings)
    offers = data.env in FAMILIES and "start" in constructor_arguments(type(data.family))
    if config.random_starts and offers:
        settings["env_kwargs"] = {"start": "random"} | (settings["env_kwargs"] or {})
        return TaskDataModule(**settings)
    return data


def _agents(config: Namespace, data: TaskDataModule, tasks: int) -> TaskAgents:
    capacity = tasks * (config.steps_per_task + config.trials_at_once * data.spec.trial_steps)
    return TaskAgents(data.spec, tasks, capacity, **config.agent.as_dict())


def _collect_group(config: Namespace, data: TaskDataModule, tasks: list[Task], folders: list[Path]) -> None:
    agents = _agents(config, data, len(tasks))
    trainer = Trainer(
        accelerator="cpu",
        plugins=LightningEnvironment(),  # One process, even in a SLURM job of several tasks.
        max_epochs=-1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[StepBudget(len(tasks) * config.steps_per_task), StepProgressBar()],
    )
    internals.leave_signals_alone(trainer)
    with closing(Histories(data, tasks, config.trials_at_once)) as histories, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You defined a `validation_step`|GPU available")
        trainer.fit(agents, histories)
        rounds = math.ceil(config.replayed_trials / config.trials_at_once) if len(tasks) > 1 else 0
        shifts = np.resize(np.random.permutation(len(tasks) - 1) + 1, rounds).tolist() if rounds else []
        replayed = [histories.play(agents.agent(), shift) for shift in shifts]
    first, last = (score(histories.rounds[index].flatten(0, 1)).returns.mean() for index in (0, -1))
    print(f"Their return per episode went from {number(first)} to {number(last)}, while exploring.")
    for index, (task, folder) in enumerate(zip(tasks, folders, strict=True)):
        own, others = ([each[index] for each in part] for part in (histories.rounds, replayed))
        if not folder.exists():
            write_task(folder, task, join_trials(own), join_trials(others) if others else None)
