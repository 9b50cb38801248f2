"""``lightmeta test``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningArgumentParser

from lightmeta.checkpoint import KEY, read_checkpoint
from lightmeta.cli.layers import File, Flag, Layer, drop_other_families, read_layers
from lightmeta.cli.parsing import blaming, make_parser, parse
from lightmeta.cli.results import print_results
from lightmeta.cli.trainers import make_trainer, prepare_process
from lightmeta.data import TaskDataModule
from lightmeta.errors import ConfigError
from lightmeta.methods import Method
from lightmeta.recipe import Recipe, import_class


def run(arguments: Sequence[str]) -> None:
    prepare_process()
    layers = [_for_testing(layer) for layer in read_layers(arguments)]
    flags = {layer.key: layer.value for layer in layers if isinstance(layer, Flag)}
    path = flags.get("--ckpt_path")
    if not path and not flags.keys() & {"-h", "--help"}:
        raise ConfigError("Name a checkpoint, as in --ckpt_path runs/pearl/seed-0/checkpoints/last.ckpt.")
    recipe: Recipe | None = read_checkpoint(Path(path).expanduser())[KEY]["data"] if path else None
    data_class: Any = import_class(recipe["class_path"], LightningDataModule) if recipe else TaskDataModule
    stored = File(str(path), {"data": recipe["init_args"] if recipe else {}})
    layers = [stored, *layers]
    drop_other_families(layers)

    parser = scoring_parser(data_class)
    config = parse(parser, layers)
    with blaming(layers):
        built = parser.instantiate(config)
        data, settings = built.data, dict(vars(built.trainer))
        trainer = make_trainer(settings, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    model = Method.load_from_checkpoint(Path(config.ckpt_path).expanduser())
    trainer.test(model, data, verbose=False)
    if trainer.is_global_zero and "test" in model.scores:
        print_results(model, data.reference_scores("test", trainer.strategy.root_device))


def scoring_parser(data_class: type[LightningDataModule] = TaskDataModule) -> LightningArgumentParser:
    parser = make_parser("test", "Score a checkpoint on test tasks. Its data settings can be overridden.")
    parser.add_argument("--ckpt_path", type=str, help="The checkpoint.")
    parser.add_class_arguments(data_class, "data", fail_untyped=False)
    return parser


def _for_testing(layer: Layer) -> Layer:
    """Let a training config serve: the model comes from the checkpoint, so its other blocks are left out."""
    if isinstance(layer, Flag):
        return Flag(layer.key.replace("data.init_args.", "data."), layer.value)
    training_only = ("model", "seed_everything", "total_steps", "checkpoint_seconds", "cpu_threads")
    content = {key: value for key, value in layer.content.items() if key not in training_only}
    data = {key: value for key, value in layer.data.items() if key != "class_path"}
    return File(layer.name, content | {"data": data} if data else content)
