"""``lightmeta fit``."""

from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar

from lightmeta import internals
from lightmeta.callbacks import Pictures, StepBudget, StepProgressBar
from lightmeta.callbacks.checkpoints import RunCheckpoints
from lightmeta.callbacks.metrics_file import MetricsFile
from lightmeta.cli.budget import asked_budget, planned, summary
from lightmeta.cli.config_files import read_settings
from lightmeta.cli.layers import File, Layer, drop_other_families, read_layers, turn_to_logs
from lightmeta.cli.parsing import Parser, blaming, make_parser, parse
from lightmeta.cli.results import report_results, write_results
from lightmeta.cli.run_folder import LAST, Resolve, first_budget, run_folder
from lightmeta.cli.trainers import as_list, make_trainer, prepare_process
from lightmeta.data import OfflineDataModule, TaskDataModule
from lightmeta.data.online import evaluation_of
from lightmeta.errors import CheckpointError, ConfigError, Interrupted, LightmetaError
from lightmeta.methods import Method
from lightmeta.settings import checks
from lightmeta.settings.comparing import Settings
from lightmeta.storage.checkpoint import brief


def run(arguments: Sequence[str]) -> None:
    prepare_process()
    layers = read_layers(arguments)
    if not layers:
        raise ConfigError(
            "Name a config, as in `lightmeta fit --config pearl.yaml`. `lightmeta list` has more."
        )
    name = next((Path(layer.name).stem for layer in layers if isinstance(layer, File)), None)
    parser = fit_parser()

    def resolve(stored: File) -> Settings:
        return _as_settings(parser, parse(parser, [stored]))

    layers = _for_budget(parser, layers, name, resolve)
    config = parse(parser, layers)
    settings = _as_settings(parser, config)

    # All that can refuse a setting comes before the folder, so that a mistake leaves none behind.
    with blaming(layers):
        _check_run_settings(config)
        if config.cpu_threads:
            torch.set_num_threads(config.cpu_threads)
        seed_everything(config.seed_everything, verbose=False)
        built = parser.instantiate(config)
        model: Method = built.model
        checkpoints, metrics = RunCheckpoints(config.checkpoint_seconds), MetricsFile(lambda: model.env_steps)
        trainer = _make_trainer(built, checkpoints, metrics)

    name = name or type(model).__name__.lower()
    with run_folder(settings, name, resolve, writes=trainer.is_global_zero) as folder:
        internals.set_root_folder(trainer, str(folder))
        if config.planned_steps and trainer.is_global_zero:
            print(summary(settings))
        metrics.open(folder / "metrics.csv")
        try:
            # Without checkpoints there is nothing to save, so a signal may end the process at once.
            saves = checkpoints in trainer.checkpoint_callbacks
            with checkpoints.stop_request if saves else nullcontext(), closing(metrics):
                _train(trainer, model, built.data, folder, checkpoints)
            _report(trainer, model, built.data, folder)
        except Interrupted:
            # Lightning's launcher kills rank 0 if another rank fails, so only rank 0 reports the signal.
            if trainer.is_global_zero:
                raise


def _for_budget(parser: Parser, layers: list[Layer], name: str | None, resolve: Resolve) -> list[Layer]:
    """``layers`` as they were planned at the run's first launch, or are now."""

    def plan(budget: int | None, *, any_learner: bool) -> list[Layer]:
        turn_to_logs(result := planned(layers, budget, any_learner=any_learner))
        drop_other_families(result)
        return result

    @cache
    def checked(budget: int | None) -> tuple[list[Layer], Settings]:
        def parsed(result: list[Layer]) -> tuple[list[Layer], Settings]:
            quiet = [layer for layer in result if not layer.name.startswith("--print_config")]
            return result, _as_settings(parser, parse(parser, quiet))

        # A setting that only the default's own learner takes keeps that learner.
        with suppress(ConfigError):
            return parsed(plan(budget, any_learner=True))
        return parsed(plan(budget, any_learner=False))

    if not any(isinstance(layer, File) and layer.is_shipped for layer in layers):
        return plan(None, any_learner=False)
    budget = first_budget(asked_budget(layers), lambda budget: checked(budget)[1], name or "", resolve)
    return checked(budget)[0]


def fit_parser() -> Parser:
    parser = make_parser("fit", "Train a method. The same command again continues its run.")
    add = parser.add_argument
    add("--seed_everything", type=int, default=0, help="The training seed.")
    add("--total_steps", type=int | None, help="The budget in env steps, summed over devices.")
    add("--planned_steps", type=int | None, help="What a shipped config is fitted to; the first total_steps.")
    add("--checkpoint_seconds", type=float, default=60.0, help="The time between checkpoints.")
    add("--cpu_threads", type=int | None, help="torch's threads in each process.")
    parser.add_subclass_arguments(Method, "model", fail_untyped=False, required=True)
    default = {"class_path": "lightmeta.TaskDataModule"}
    parser.add_subclass_arguments(LightningDataModule, "data", default=default, fail_untyped=False)
    parser.link_arguments("data.spec", "model.init_args.spec", apply_on="instantiate")
    return parser


def _as_settings(parser: Parser, config: Namespace) -> Settings:
    return read_settings(parser.dump(config, skip_unset=False), "The resolved config")


def _check_run_settings(config: Namespace) -> None:
    checks.positive(
        total_steps=config.total_steps, planned_steps=config.planned_steps, cpu_threads=config.cpu_threads
    )
    checks.non_negative(checkpoint_seconds=config.checkpoint_seconds)
    if not 0 <= config.seed_everything < 2**32:
        raise ConfigError(f"seed_everything must be from 0 to {2**32 - 1}, but is {config.seed_everything}.")
    limits = config.trainer
    limited = limits.max_epochs is not None or limits.max_steps >= 0 or limits.max_time or limits.fast_dev_run
    if not (config.total_steps or limited):
        raise ConfigError("Training would never end. Set total_steps, as in --total_steps=1e6.")


def _make_trainer(built: Namespace, checkpoints: RunCheckpoints, metrics: MetricsFile) -> Trainer:
    settings: dict[str, Any] = dict(vars(built.trainer))
    callbacks: list[Callback] = [Pictures(), *([StepBudget(built.total_steps)] if built.total_steps else [])]
    callbacks.append(LambdaCallback(on_train_start=lambda _, method: _notice_masks(built.data, method)))
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in as_list(settings["callbacks"]))
    if settings["enable_progress_bar"] is not False and not has_own_bar:
        callbacks.append(StepProgressBar())
    if settings["enable_checkpointing"] is not False:
        callbacks.append(checkpoints)
    epochs = -1 if settings["max_epochs"] is None else settings["max_epochs"]
    loggers = [metrics, *as_list(settings["logger"])]
    trainer = make_trainer(settings, callbacks, logger=loggers, max_epochs=epochs)
    internals.leave_signals_alone(trainer)
    return trainer


def _notice_masks(data: TaskDataModule | OfflineDataModule, method: Method) -> None:
    if data.spec.has_action_mask and not method.spec.has_action_mask and method.trainer.is_global_zero:
        print("This run began without action masks, and goes on ignoring them. A new run would use them.")


def _train(
    trainer: Trainer, model: Method, data: LightningDataModule, folder: Path, checkpoints: RunCheckpoints
) -> None:
    last = folder / LAST
    resumes = last.exists()
    if trainer.is_global_zero:
        print(f"{'Continuing' if resumes else 'Training'} {type(model).__name__} in {folder}", flush=True)
        if isinstance(data, OfflineDataModule):
            print(data, flush=True)
        elif (simulator := evaluation_of(data)) and simulator.cuts.applies:
            print(simulator.cuts.rule(), flush=True)
    try:
        trainer.fit(model, data, ckpt_path=last if resumes else None)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        restoring = resumes and checkpoints in trainer.checkpoint_callbacks and not checkpoints.is_restored
        if isinstance(error, LightmetaError) or not restoring:
            raise
        raise CheckpointError(
            f"Cannot continue from {last}, which is damaged or another run's. {brief(error)}"
        ) from error


def _report(trainer: Trainer, model: Method, data: LightningDataModule, folder: Path) -> None:
    if simulator := evaluation_of(data):
        trainer.test(model, data, verbose=False)
    if trainer.is_global_zero:
        if simulator and "test" in model.scores:
            report_results(model, simulator, trainer.strategy.root_device, folder)
        else:
            write_results(folder, model, None, {}, None)
            print("It has not been scored. `lightmeta test --ckpt_path FILE --data.env=NAME` does that.")
        print(f"{model.env_steps:,} env steps and {model.updates:,} updates in {model.seconds:,.0f} s.")
        if model.env_steps <= getattr(model, "warmup_steps", -1):
            print("The run ended within model.warmup_steps, before it began to learn. Raise total_steps.")
        total = model.seconds or 1
        shares = (f"{seconds / total:.0%} {phase}" for phase, seconds in model.seconds_by_phase.items())
        print(f"Of that time: {', '.join(shares)}.")
        print(f"The results and checkpoints are in {folder}")
