"""``lightmeta.test``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule

from lightmeta.callbacks import Pictures
from lightmeta.callbacks.tracing import Tracing
from lightmeta.data import OfflineDataModule, TaskDataModule
from lightmeta.data.offline import EVALUATION_KEYS
from lightmeta.data.online import evaluation_of
from lightmeta.deploy.agent import DeployedAgent
from lightmeta.deploy.video import Recorder
from lightmeta.errors import CheckpointError, ConfigError
from lightmeta.methods import MPC, TDM, Method, ModelBasedMethod
from lightmeta.planners import Planner
from lightmeta.runs.cluster import starts_ranks
from lightmeta.runs.configs.free_form import FREE_FORM_KEYS
from lightmeta.runs.configs.layers import File, Flag, Layer, drop_other_families, path_of, without_training
from lightmeta.runs.configs.mappings import Config, layers_of
from lightmeta.runs.configs.parsing import Parser, blaming, make_parser, parse
from lightmeta.runs.results import baseline_contest, print_trust, print_verdicts, report_results
from lightmeta.runs.run import Run
from lightmeta.runs.trainers import as_command, make_trainer
from lightmeta.runs.trust_map import map_trust, write_trust
from lightmeta.settings.comparing import without_logs
from lightmeta.storage.checkpoint import KEY, read_checkpoint, rebuilding
from lightmeta.storage.recipe import Recipe, import_class, outside_modules, restored
from lightmeta.storage.trust import env_modules, require_trusted


def test(*configs: Config, trust: Sequence[str] = (), **settings: Any) -> Run:
    """Score a checkpoint as ``lightmeta test`` does.

    Args:
        *configs: Names, paths or mappings, whose data settings replace the checkpoint's.
        trust: The modules that a checkpoint from someone else may import.
        **settings: ``ckpt_path``, and perhaps ``out``, ``video``, ``planner`` and ``trust_map``. Without
            ``out`` nothing is written.
    """
    with as_command(trust):
        return score_checkpoint(layers_of(configs, settings))


# pytest would collect it from any test file that imports it.
test.__test__ = False  # type: ignore[attr-defined]


def score_checkpoint(given: Sequence[Layer], *, starts_own_ranks: bool = False) -> Run:
    """``starts_own_ranks`` if this process is the command's, which Lightning may then start again."""
    layers = [without_training(layer) for layer in given]
    if not (path := path_of("ckpt_path", layers)):
        raise ConfigError("Name a checkpoint, as in --ckpt_path runs/pearl/seed-0/checkpoints/last.ckpt.")
    entry = read_checkpoint(path)[KEY]
    try:
        with rebuilding(entry):
            data_class, stored = _stored_data(entry, layers)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot test {path}. {error}") from None
    changed = {key for layer in layers for key in layer.data}
    lost = [key for key in (entry.get("data") or {}).get("omitted", []) if key not in changed]
    # A score needs neither.
    lost = [key for key in lost if key not in ("baseline", "reward_function")]
    if lost and "env" not in changed:
        raise ConfigError(f"{path} could not store data.{lost[0]}, which was not plain data. Set it again.")
    layers = [File(str(path), {"data": stored}), *layers]

    parser = scoring_parser(data_class)
    config = parse(parser, layers)
    if starts_ranks(config.trainer) and not starts_own_ranks:
        config.trainer.devices = 1  # A score does not depend on their number.
    with blaming(layers):
        built = parser.instantiate(config)
        data, settings = built.data, dict(vars(built.trainer))
        if not changed & {"env", "vary", "test_vary", "train_tasks", "test_tasks"}:
            data.task_rules = entry["task_rules"]
        if simulator := evaluation_of(data):
            simulator.is_training_env = not changed & {"env", "env_kwargs", "wrappers"}
        out = _output_folder(config.out) if config.out else None
        # The training split is the one that the agent had only if no setting but the test's was changed.
        as_trained = "train_tasks" in stored and all(
            key.startswith(("test_", "task_change", "constraints", "baseline", "workers")) for key in changed
        )
        settings |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        settings |= {"default_root_dir": out} if out else {}
        tracing = Pictures(mark_training_tasks=as_trained, signals=True) if out else Tracing()
        trainer = make_trainer(settings, [tracing])
        model = Method.load_from_checkpoint(config.ckpt_path, **_planner(built, layers, entry))
    if config.video and not model.acts:
        raise ConfigError(f"--video needs an agent, but a {type(model).__name__} does not act.")
    recorder = None
    if config.video and trainer.is_global_zero:
        recorder = Recorder(data.family, data.tasks["test"][0], Path(config.video).expanduser())
    trainer.test(model, data, verbose=False)
    result = {}
    if trainer.is_global_zero and "test" in model.scores:
        trained = entry | {"path": path}
        result = report_results(model, data, tracing.traces, out, trained, as_trained=as_trained)
        if trust := config.trust_map and map_trust(model, data, as_trained=as_trained):
            print_trust(trust)
            if out:
                write_trust(trust, out)
        if out:
            print(f"The results and pictures are in {out}")
        print_verdicts(result, baseline_contest(model, data))
    if recorder:
        agent = DeployedAgent(model.cpu().eval().agent(), model.spec, seed=0)
        recorder.record(agent, data.spec.episodes_per_trial)
        print(f"Wrote {recorder.path}, a trial of the first test task")
    return Run(out and out.absolute(), path, result)


def _sets(layer: Layer, key: str, block: str = "") -> bool:
    if isinstance(layer, Flag):
        return layer.key == f"--{block}{key}"
    return key in (layer.data if block else layer.content)


def _planner(built: Namespace, layers: Sequence[Layer], entry: dict[str, Any]) -> dict[str, Any]:
    """The override that ``planner`` asks for, in a flag or a file; null is one too."""
    if built.planner is None and not any(_sets(layer, "planner") for layer in layers):
        return {}
    with rebuilding(entry):
        method = import_class(entry["model"]["class_path"], Method)
    if not issubclass(method, TDM | MPC | ModelBasedMethod):
        raise ConfigError(f"--planner does not apply: {entry['model']['class_path']} cannot plan.")
    return {"planner": built.planner}


def _stored_data(entry: dict[str, Any], layers: Sequence[Layer]) -> tuple[Any, dict[str, Any]]:
    """The DataModule's class, and the stored settings that ``layers`` leave in force, if those may run."""
    cls, settings = _scoring_recipe(entry)
    stored = restored(settings)
    # To the parser these would be instructions, such as `wrappers+`.
    if odd := [key for key in stored if not key.isidentifier() or key in ("class_path", "init_args")]:
        raise CheckpointError(f"It is damaged: {odd[0]!r} is not a data setting.")
    drop_other_families([File("", {"data": stored}), *layers])
    for key in ("env", "wrappers", "baseline"):
        if any(_sets(layer, key, "data.") for layer in layers):
            stored.pop(key, None)
    # The parser imports a class path anywhere but in the free-form settings.
    parsed = {key: value for key, value in stored.items() if key not in FREE_FORM_KEYS}
    # All at once, so that the error gives the whole flag. A class beside the user's env needs no more.
    named = {module for layer in layers for module in env_modules({"env": layer.data.get("env")})}
    require_trusted({*outside_modules([entry["model"], parsed])} - named | env_modules(stored))
    return cls, stored


def _scoring_recipe(entry: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class and the settings of the DataModule that scores a checkpoint."""
    recipe: Recipe | None = entry.get("data")
    if not recipe:
        return TaskDataModule, {}
    cls = import_class(recipe["class_path"], LightningDataModule)
    if not issubclass(cls, OfflineDataModule):
        return cls, without_logs(recipe["init_args"])
    # Scoring needs the simulator, and not the logs.
    settings = {key: value for key, value in recipe["init_args"].items() if key in EVALUATION_KEYS and value}
    settings |= {key: entry["spec"][key] for key in ("episodes_per_trial", "episode_steps")}
    return TaskDataModule, settings


def _output_folder(name: str) -> Path:
    folder = Path(name).expanduser()
    has_results = any((folder / each).exists() for each in ("checkpoints", "metrics.csv"))
    if has_results and (folder / "config.yaml").exists():
        raise ConfigError(f"--out {folder} is a run's own folder, whose results would be lost. Name another.")
    return folder


def scoring_parser(data_class: type[LightningDataModule] = TaskDataModule) -> Parser:
    parser = make_parser("test", "Score a checkpoint on test tasks. Its data settings can be overridden.")
    add = parser.add_argument
    add("--ckpt_path", type=str, help="The checkpoint.")
    add("--out", type=str | None, help="A folder for result.json, the tables and the pictures.")
    add("--video", type=str | None, nargs="?", const="trial.gif", help="A .gif or .mp4 of one trial.")
    add("--planner", type=Planner | None, help="Act by this planner, or by none.")
    add("--trust_map", type=bool, default=True, help="Also play along each parameter, beyond its range.")
    parser.add_class_arguments(data_class, "data", fail_untyped=False)
    return parser
