"""``lightmeta.identify``."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightmeta.data import TaskDataModule
from lightmeta.data.formats.logs import Log
from lightmeta.data.formats.reading import LogSource
from lightmeta.data.mixing import TrialSampler
from lightmeta.errors import ConfigError
from lightmeta.identification.dynamics import Dynamics, Moves
from lightmeta.identification.ranges import covering_vary, task_at
from lightmeta.identification.search import Calibration, Fit, Prior
from lightmeta.identification.simulating import Twin
from lightmeta.runs.configs.files import as_yaml
from lightmeta.runs.configs.layers import File, Layer, drop_other_families, without_training
from lightmeta.runs.configs.mappings import Config, layers_of
from lightmeta.runs.configs.parsing import Parser, blaming, make_parser, parse
from lightmeta.runs.run import Study
from lightmeta.runs.several import study_folder
from lightmeta.runs.trainers import as_command
from lightmeta.settings import checks
from lightmeta.settings.comparing import without_logs
from lightmeta.spec import Spec, Steps
from lightmeta.storage.files import as_text, publishing, write_rows
from lightmeta.wording import first_few, label, number

MOST_PICTURES = 100


class Machine:
    """The ``simulator`` that data ``settings`` describe, and the logs of the machine that it stands for."""

    def __init__(self, settings: dict[str, Any]) -> None:
        if not (path := settings.pop("path") or settings["demonstrations"]):
            raise ConfigError("identify needs logs. Set data.path, and for CSV or Parquet data.columns.")
        self.source, self.vary = LogSource(path, settings["columns"], None), settings["vary"] or {}
        steady: dict[str, Any] = {"episodes_per_trial": 1, "show_task": False, "task_change_steps": None}
        self.simulator = TaskDataModule(**without_logs(settings) | steady)
        self.spec = self.simulator.spec
        if not self.spec.task_fields:
            raise ConfigError("identify needs parameters to estimate, but this env has none. Set data.vary.")
        if self.spec.image_fields or (settings["baseline"] and settings["hide"]):
            raise ConfigError("identify reads no images, and a baseline needs all readings. Check data.hide.")
        self.dataset = self.source.read_beside(self.spec, settings["hide"] or (), needs_rewards=False)


def identifying_parser() -> Parser:
    description = "Estimate the simulator's parameters from each log of a real machine."
    add = (parser := make_parser("identify", description, trainer=False)).add_argument
    add(
        "--out",
        type=str,
        default="runs/identify",
        help="The folder for estimates.csv, vary.yaml and pictures.",
    )
    add("--simulated_steps", type=int, default=240_000, help="The steps from which the dynamics are learned.")
    parser.add_class_arguments(TaskDataModule, "data", fail_untyped=False)
    add("--data.path", type=str | None, help="The logs, in any form that training reads.")
    return parser


def identify(*configs: Config, trust: Sequence[str] = (), **settings: Any) -> Study:
    """Estimate the simulator's parameters from each log, as ``lightmeta identify`` does.

    Args:
        *configs: Names, paths or mappings, which give the simulator and the logs.
        trust: The modules that a checkpoint from someone else may import.
        **settings: ``out`` and ``simulated_steps``.

    Returns:
        A ``Study`` whose ``result`` holds the rows of ``estimates.csv``.
    """
    with as_command(trust), isolate_rng():
        layers = _data_layers(layers_of(configs, settings))
        config = parse(parser := identifying_parser(), layers)
        with blaming(layers):
            checks.positive(simulated_steps=config.simulated_steps)
            folder, data = study_folder(config.out), Machine(parser.settings(config)["data"])
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(data.simulator.task_seed)
        print(data.dataset.summary(), flush=True)
        with data.simulator.keeping_env():
            return Study(folder.absolute(), _estimate(data, config.simulated_steps, folder), {})


def _data_layers(given: Sequence[Layer]) -> list[Layer]:
    layers = [without_training(layer, "trainer") for layer in given]
    drop_other_families(layers)
    for file in (layer for layer in layers if isinstance(layer, File)):
        for key in ("mixing", "mixed_share", "stitching"):
            file.data.pop(key, None)
    return layers


def _estimate(data: Machine, steps: int, folder: Path) -> list[dict[str, Any]]:
    spec, logs = data.spec, [_moves_of(log) for log in data.dataset.logs]
    sampler = TrialSampler(data.dataset.logs, dataclasses.replace(spec, task_size=0), 0, None)
    twin = Twin(data.simulator, logs, Steps.from_trials(sampler.sample(32, np.random.default_rng(0))))
    moves, tasks = twin.training_moves(steps)
    model, prior = Dynamics.fitted(moves, tasks), Prior(tasks.unique(dim=0))
    known, truth = twin.known_logs()
    fit = Fit.of(logs, model, prior)
    std, flags = Calibration(Fit.of(known, model, prior), truth, prior).applied(fit)

    root = data.source.root
    paths = [Path(log.name) for log in data.dataset.logs]
    names = [path.relative_to(root).as_posix() if root in path.parents else path.name for path in paths]
    rows: list[dict[str, Any]] = [{"file": name} for name in names]
    for row, means, stds, flag in zip(rows, fit.mean.tolist(), std.tolist(), flags.tolist(), strict=True):
        for name, mean, spread in zip(spec.task_names, means, stds, strict=True):
            row |= {f"{name}.mean": float(f"{mean:.7g}"), f"{name}.std": float(f"{spread:.3g}")}
        row["out_of_range"] = int(flag)
    with publishing(folder / "estimates.csv") as file:
        write_rows(file, [{as_text(key): as_text(value) for key, value in row.items()} for row in rows])
    like = data.simulator.sample_in_training_range(twin.rng)
    with publishing(folder / "vary.yaml") as file:
        file.write(as_yaml({"data": {"vary": covering_vary(fit.mean, std, prior, like, spec, data.vary)}}))
    nearest = prior.nearest(fit.mean)
    for index in flags.int().argsort(descending=True, stable=True)[:MOST_PICTURES].tolist():
        episode = twin.episode_like(logs[index], task_at(nearest[index], like, spec))
        _draw(data, rows[index], logs[index], episode, folder)
    _print_summary(spec, names, fit.mean, std, flags, prior)
    print(f"Wrote estimates.csv, vary.yaml and pictures in {folder}")
    return rows


def _moves_of(log: Log) -> Moves:
    rows = [start + np.arange(length) for start, length in log.episodes]
    steps, clock = log.read(np.concatenate(rows)), np.concatenate([each - each[0] for each in rows])
    change = steps["next_observation"] - steps["observation"]
    columns = (torch.from_numpy(each).float() for each in (steps["observation"], steps["action"], change))
    return Moves._make([*columns, torch.from_numpy(clock)])


def _draw(data: Machine, row: dict[str, Any], log: Moves, episode: Moves, folder: Path) -> None:
    # Matplotlib takes a while to import.
    from lightmeta.report.figures.logs import log_against_simulation

    length, signals = int((log.clock == 0).cumsum(0).eq(1).sum()), dict[str, Any]()
    for key, codec in (("action", data.spec.actions), ("observation", data.spec.observations)):
        shown = (codec.shown_values(getattr(each, key)[:length].numpy()) for each in (log, episode))
        logged, simulated = (np.hstack([values for _, values in each]).T for each in shown)
        names = np.atleast_1d((data.source.columns or {}).get(key, [])).tolist()
        names = names if len(names) == len(logged) else [f"{key} {index}" for index in range(len(logged))]
        signals |= dict(zip(map(str, names), zip(logged, simulated, strict=True), strict=True))
    title = label(row["file"]) + ", which the simulator cannot explain" * row["out_of_range"]
    with publishing(folder / "pictures" / f"{row['file']}.png", binary=True, root=folder) as file:
        log_against_simulation(title, signals).savefig(file, format="png", dpi=80)


def _print_summary(
    spec: Spec, names: list[str], mean: Tensor, std: Tensor, flags: Tensor, prior: Prior
) -> None:
    for index, name in enumerate(spec.task_names if not flags.all() else ()):
        own, spread = mean[~flags, index], float(std[~flags, index].median())
        ends = f"from {number(float(own.min()))} to {number(float(own.max()))}"
        is_hidden = spread > 0.7 * prior.spread[index] > 0
        print(f"{name}: {ends}, each ± {spread:.2g}." + " These logs say little about it." * bool(is_hidden))
    if flags.any():
        flagged = [name for name, flag in zip(names, flags, strict=True) if flag]
        print(f"No task in the ranges explains {len(flagged)} of {len(names)} logs: {first_few(flagged)}.")
        print(
            "Look at their pictures. If an estimate lies at the end of its range, widen that and run again."
        )
