"""``lightmeta test``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningArgumentParser

from lightmeta.agents import DeployedAgent
from lightmeta.callbacks import Pictures
from lightmeta.checkpoint import KEY, read_checkpoint
from lightmeta.cli.layers import File, Flag, Layer, drop_other_families, read_layers, without_training
from lightmeta.cli.parsing import blaming, make_parser, parse
from lightmeta.cli.results import print_results, write_results
from lightmeta.cli.trainers import make_trainer, prepare_process
from lightmeta.data import OfflineDataModule, TaskDataModule
from lightmeta.data.offline import EVALUATION_KEYS
from lightmeta.errors import ConfigError
from lightmeta.methods import MPC, TDM, Method, ModelBasedMethod
from lightmeta.planners import Planner
from lightmeta.recipe import Recipe, import_class
from lightmeta.video import Recorder


def run(arguments: Sequence[str]) -> None:
    prepare_process()
    layers = [without_training(layer) for layer in read_layers(arguments)]
    flags = {layer.key: layer.value for layer in layers if isinstance(layer, Flag)}
    path = flags.get("--ckpt_path")
    if not path and not flags.keys() & {"-h", "--help"}:
        raise ConfigError("Name a checkpoint, as in --ckpt_path runs/pearl/seed-0/checkpoints/last.ckpt.")
    entry = read_checkpoint(Path(path).expanduser())[KEY] if path else {}
    data_class, stored = _stored_data(entry)
    given = {key for layer in layers for key in layer.data}
    lost = [key for key in (entry.get("data") or {}).get("omitted", []) if key not in given]
    if lost and "env" not in given:
        raise ConfigError(f"{path} could not store data.{lost[0]}, which was not plain data. Set it again.")
    layers = [File(str(path), {"data": stored}), *layers]
    drop_other_families(layers)

    parser = scoring_parser(data_class)
    config = parse(parser, layers)
    with blaming(layers):
        built = parser.instantiate(config)
        data, settings = built.data, dict(vars(built.trainer))
        out = _output_folder(config.out)
        # The training split is the one that the agent had only if no setting but the test's was changed.
        as_trained = "train_tasks" in stored and all(
            key.startswith("test_") for layer in layers[1:] for key in layer.data
        )
        trainer = make_trainer(
            settings | ({"default_root_dir": out} if out else {}),
            [Pictures(mark_training_tasks=as_trained)] if out else [],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        model = Method.load_from_checkpoint(
            Path(config.ckpt_path).expanduser(), **_planner(built, layers, entry)
        )
    if config.video and not model.acts:
        raise ConfigError(f"--video needs an agent, but a {type(model).__name__} does not act.")
    films = config.video and trainer.is_global_zero
    recorder = (
        Recorder(data.family, data.tasks["test"][0], Path(config.video).expanduser()) if films else None
    )
    trainer.test(model, data, verbose=False)
    if trainer.is_global_zero and "test" in model.scores:
        references = data.reference_scores("test", device=trainer.strategy.root_device)
        print_results(model, references)
        if out:
            write_results(out, model, data.tasks["test"], references, trained=entry)
            print(f"The results and pictures are in {out}")
    if recorder:
        recorder.record(
            DeployedAgent(model.cpu().eval().agent(), model.spec, seed=0), data.spec.episodes_per_trial
        )
        print(f"Wrote {recorder.path}, a trial of the first test task")


def _planner(built: Namespace, layers: Sequence[Layer], entry: dict[str, Any]) -> dict[str, Any]:
    """The override that ``planner`` asks for, in a flag or a file; null is one too."""
    named = (
        each.key == "--planner" if isinstance(each, Flag) else "planner" in each.content for each in layers
    )
    if built.planner is None and not any(named):
        return {}
    if not issubclass(import_class(entry["model"]["class_path"], Method), TDM | MPC | ModelBasedMethod):
        raise ConfigError(f"--planner does not apply: {entry['model']['class_path']} cannot plan.")
    return {"planner": built.planner}


def _stored_data(entry: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class and the settings of the DataModule that scores a checkpoint."""
    recipe: Recipe | None = entry.get("data")
    if not recipe:
        return TaskDataModule, {}
    cls = import_class(recipe["class_path"], LightningDataModule)
    if not issubclass(cls, OfflineDataModule):
        return cls, recipe["init_args"]
    # Scoring needs the simulator, and not the logs.
    settings = {key: value for key, value in recipe["init_args"].items() if key in EVALUATION_KEYS and value}
    return TaskDataModule, settings | {
        key: entry["spec"][key] for key in ("episodes_per_trial", "episode_steps")
    }


def _output_folder(name: str | None) -> Path | None:
    folder = Path(name).expanduser() if name else None
    if folder and (folder / "config.yaml").exists() and (folder / "checkpoints").exists():
        raise ConfigError(f"--out {folder} is a run's own folder, whose results would be lost. Name another.")
    return folder


def scoring_parser(data_class: type[LightningDataModule] = TaskDataModule) -> LightningArgumentParser:
    parser = make_parser("test", "Score a checkpoint on test tasks. Its data settings can be overridden.")
    parser.add_argument("--ckpt_path", type=str, help="The checkpoint.")
    parser.add_argument(
        "--out", type=str | None, help="A folder for result.json, tasks.csv and the pictures."
    )
    parser.add_argument(
        "--video", type=str | None, nargs="?", const="trial.gif", help="A .gif or .mp4 of one trial."
    )
    parser.add_argument("--planner", type=Planner | None, help="Act by this planner, or by none.")
    parser.add_class_arguments(data_class, "data", fail_untyped=False)
    return parser
