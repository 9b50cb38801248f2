"""``lightmeta.benchmark``: methods against envs, over seeds."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

from lightmeta.data.online import evaluation_of
from lightmeta.errors import ConfigError, TrainingError
from lightmeta.report.grid import grid_cells, grid_rows
from lightmeta.report.page import write_report
from lightmeta.report.tables import table_row, write_csv
from lightmeta.runs.configs.budget import names_method
from lightmeta.runs.configs.layers import File, Layer, source_of, value_of
from lightmeta.runs.configs.mappings import Config, layers_of
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.folder import require_continuable
from lightmeta.runs.pool import Job, run_all
from lightmeta.runs.reporting import group_in, print_grid
from lightmeta.runs.run import Run, Study
from lightmeta.runs.several import SEEDS, build, in_folder, seed_jobs, study_folder
from lightmeta.runs.trainers import as_command
from lightmeta.settings.comparing import PROBLEM_KEYS, is_resolved
from lightmeta.storage.files import publishing

# Each a config, or several of which the later win. A mapping gives them names.
Entries = Config | Sequence[Config | Sequence[Config]] | Mapping[str, Config | Sequence[Config]]


@dataclass
class Pair:
    """One method on one env.

    Attributes:
        problem: What decides the test that it takes, by the name of the setting.
    """

    method: str
    env: str
    plan: Plan
    problem: dict[str, Any]
    jobs: list[Job]


def benchmark(
    *configs: Config,
    methods: Entries,
    envs: Entries | None = None,
    out: str | Path | None = None,
    trust: Sequence[str] = (),
    **settings: Any,
) -> Study:
    """Train each method on each env, on all cores, and write one table and one page.

    Each run is the one that ``fit(method, env, *configs, **settings)`` would make, and there are 3 ``seeds``
    by default. The same call again continues, and trains only what is new or unfinished.

    Args:
        *configs: What all runs share.
        methods: Each a config, or a list of configs. A mapping of names to those chooses their names.
        envs: The same, or env names. By default each method has the env of its own config.
        out: The folder; ``runs/benchmark`` by default.
        trust: The modules that a checkpoint from someone else may import.
        **settings: Top-level settings, such as ``total_steps``, ``seeds`` and ``jobs``.
    """
    shared = layers_of(configs, settings)
    rows, columns = _named(methods, "methods"), {"": []} if envs is None else _named(envs, "envs")
    if envs is not None and (source := next((each for each in shared if "env" in each.data), None)):
        raise ConfigError(f"{source.name} would replace every one of envs. Leave out one of the two.")
    if source := source_of("default_root_dir", shared):
        raise ConfigError(f"{source.name}: each run of a benchmark has its own folder. Set out.")
    folder = study_folder(out or "runs/benchmark")
    with as_command(trust):
        pairs = [
            _planned(method, env, [*rows[method], *columns[env], *shared], folder)
            for env, method in product(columns, rows)
        ]
        _require_same_tests(pairs)
        # Seed by seed, so that a benchmark which is cut short has something for every pair.
        jobs = [job for seed in zip_longest(*(pair.jobs for pair in pairs)) for job in seed if job]
        try:
            run_all(jobs, *(pair.plan for pair in pairs))
        except TrainingError:
            _report(pairs, folder)
            raise
    return _report(pairs, folder)


def _named(entries: Entries, key: str) -> dict[str, list[Layer]]:
    """The layers of each method or env, under its name: by default that of its files."""
    if isinstance(entries, Mapping) and not entries.keys() & {"model", "data"}:
        listed = [(str(name), _parts(entry)) for name, entry in entries.items()]
    else:
        parts = [_parts(entry) for entry in (entries if isinstance(entries, list | tuple) else [entries])]
        short = [_name_of(each, key, short=True) for each in parts]
        names = [
            _name_of(each, key, short=short.count(name) == 1) for name, each in zip(short, parts, strict=True)
        ]
        listed = list(zip(names, parts, strict=True))
    if not listed:
        raise ConfigError(f"{key} is empty. Name at least one.")
    folders = [_folder_name(name).lower() for name, _ in listed]
    if twice := [name for (name, _), each in zip(listed, folders, strict=True) if folders.count(each) > 1]:
        raise ConfigError(f"{key} has {twice[0]} twice. Give each its own name.")
    named = {name: [each for part in own for each in _layers(part, key)] for name, own in listed}
    for layers in named.values() if key == "envs" else ():
        if not any(layer.data.keys() & {"env", "path"} for layer in layers):
            raise ConfigError(f"{layers[0].name} is among envs, but sets no data.env.")
    return named


def _parts(entry: Any) -> list[Any]:
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def _is_env(part: Any, key: str) -> bool:
    """Whether it is an env's name or its class, and not a config."""
    return key == "envs" and (
        callable(part) or (isinstance(part, str) and not part.endswith(("yaml", "yml")))
    )


def _name_of(parts: list[Any], key: str, *, short: bool) -> str:
    if not all(isinstance(part, str | os.PathLike) or _is_env(part, key) for part in parts):
        raise ConfigError(f'{key} has an entry without a name. Name each, as in {key}={{"mine": config}}.')
    names = [getattr(part, "__name__", str(part)) for part in parts]
    return "+".join(Path(name).stem if short and name.endswith(("yaml", "yml")) else name for name in names)


def _layers(part: Any, key: str) -> list[Layer]:
    layers = layers_of([], {"data.env": part}) if _is_env(part, key) else layers_of([part])
    if key == "envs" and any(map(names_method, layers)):
        raise ConfigError(f"{layers[0].name} is among envs, but names a method. Keep only its data block.")
    return layers


def _planned(method: str, env: str, layers: list[Layer], folder: Path) -> Pair:
    """A pair whose runs can all start or continue."""
    if not any(isinstance(layer, File) and layer.follows_budget for layer in layers):
        # That is for the other methods.
        own = [layer for layer in layers if isinstance(layer, File) and is_resolved(layer.content)]
        layers = [*layers, *layers_of([], {"planned_steps": value_of("planned_steps", own)})]
    try:
        # No run is in that folder itself, so every seed is planned for the budget that is asked for now.
        built = build(plan := Plan([*layers, in_folder(folder)]))
        data, given = evaluation_of(built.data), plan.settings["data"].get("init_args", {})
        if data is None or not built.model.acts:
            raise ConfigError("A benchmark needs an agent that acts, and an env to score it in.")
    except ConfigError as error:
        raise ConfigError(f"{method}{f' on {env}' * bool(env)}: {error}") from None
    env = env or str(given.get("env"))
    root = folder / _folder_name(env) / _folder_name(method)
    jobs = seed_jobs(plan, plan.config.seeds or SEEDS, root, f"{method} on {env},")
    for seed, job in enumerate(jobs, plan.config.seed_everything):
        require_continuable(job.folder, plan.settings | {"seed_everything": seed}, plan.resolve)
    problem = {key: given.get(key) or None for key in (*PROBLEM_KEYS, "task_seed")}
    problem |= {key: getattr(data.spec, key) for key in ("episodes_per_trial", "episode_steps")}
    return Pair(method, env, plan, problem | {"test_tasks": data.tasks["test"]}, jobs)


def _require_same_tests(pairs: Sequence[Pair]) -> None:
    """A method's config can hold data settings too, and its returns would then mean something else."""
    firsts: dict[str, Pair] = {}
    for pair in pairs:
        first = firsts.setdefault(pair.env, pair)
        for key in (key for key, value in pair.problem.items() if repr(value) != repr(first.problem[key])):
            raise ConfigError(
                f"{first.method} and {pair.method} differ in data.{key} on {pair.env}, so their returns "
                "could not be compared. Set it for both, in the env's config."
            )


def _report(pairs: Sequence[Pair], folder: Path) -> Study:
    groups = [group_in(pair.method, [job.folder for job in pair.jobs], pair.env) for pair in pairs]
    rows = [table_row(group) for group in groups]
    with publishing(folder / "table.csv") as file:
        write_csv(file, grid_rows(rows))
    page, *_ = write_report(groups, folder / "report.html", as_grid=True)
    print_grid(grid_cells(rows))
    print(f"Wrote {page} and table.csv")
    runs = {
        (pair.method, pair.env): [Run.read(run.folder) for run in group.finished]
        for pair, group in zip(pairs, groups, strict=True)
    }
    return Study(folder.absolute(), grid_rows(rows), runs)


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.+=-]+", "-", name).strip(".-")[:100] or "unnamed"
