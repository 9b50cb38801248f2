"""One run: from its plan to its results."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.utilities import rank_zero_only

from lightmeta import internals
from lightmeta.callbacks import Pictures, StepBudget, StepProgressBar
from lightmeta.callbacks.checkpoints import RunCheckpoints
from lightmeta.callbacks.metrics_file import MetricsFile
from lightmeta.data import OfflineDataModule, TaskDataModule
from lightmeta.data.online import evaluation_of
from lightmeta.errors import CheckpointError, Interrupted, LightmetaError
from lightmeta.methods import Method
from lightmeta.methods.controllers import is_controller
from lightmeta.runs.configs.budget import summary
from lightmeta.runs.configs.parsing import blaming
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.folder import LAST, run_folder
from lightmeta.runs.results import (
    about_rewards,
    baseline_contest,
    print_verdicts,
    report_results,
    write_results,
)
from lightmeta.runs.trainers import accelerator_of, as_list, make_trainer
from lightmeta.storage.checkpoint import KEY, brief, read_checkpoint
from lightmeta.training.precision import fastest_precision, fastest_products


def train(plan: Plan, callbacks: Sequence[Callback] = (), *, tests: bool = True) -> Path:
    """Start or continue the run, and give its folder. Unless it ``tests``, it meets no test task.

    A finished run is tested again, since its env may have been edited.
    """
    config = plan.config
    # All that can refuse a setting comes before the folder, so that a mistake leaves none behind.
    if config.cpu_threads:
        torch.set_num_threads(config.cpu_threads)
    seed_everything(config.seed_everything, verbose=False)
    built = plan.build()
    with blaming(plan.layers):
        model: Method = built.model
        model.calibrates &= tests
        if is_controller(config.init_from):
            model.init_from(config.init_from)
        checkpoints, metrics = RunCheckpoints(config.checkpoint_seconds), MetricsFile(lambda: model.env_steps)
        pictures = Pictures()
        in_precision = partial(_make_trainer, built, [*callbacks, pictures], checkpoints, metrics)
        chosen = _chosen_precision(built)
        trainer = in_precision(chosen)

    simulator = evaluation_of(built.data)
    with (
        simulator.keeping_env() if simulator else nullcontext(),
        run_folder(plan.settings, plan.name, plan.resolve, writes=trainer.is_global_zero) as folder,
    ):
        if chosen and (folder / LAST).exists():
            # A run goes on as it began, whatever this release or this processor would choose.
            begun = read_checkpoint(folder / LAST)[KEY].get("precision", "32-true")
            trainer = trainer if begun == chosen else in_precision(begun)
        internals.set_root_folder(trainer, str(folder))
        if config.init_from and not (is_controller(config.init_from) or (folder / LAST).exists()):
            model.init_from(config.init_from)
        for line in ([summary(plan.settings)] if config.planned_steps else []) + plan.unused:
            rank_zero_only(print)(line)
        metrics.open(folder / "metrics.csv")
        try:
            # Without checkpoints there is nothing to save, so a signal may end the process at once.
            saves = checkpoints in trainer.checkpoint_callbacks
            with checkpoints.stop_request if saves else nullcontext(), closing(metrics):
                _train(trainer, model, built.data, folder, checkpoints)
            if tests:
                _report(trainer, model, built.data, folder, pictures)
        except Interrupted:
            # Lightning's launcher kills rank 0 if another rank fails, so only rank 0 reports the signal.
            if trainer.is_global_zero:
                raise
    return folder


def _chosen_precision(built: Namespace) -> str | None:
    """None if the user has chosen, or the method leaves no choice."""
    settings = vars(built.trainer)
    if settings["precision"] is not None or settings["plugins"] or not built.model.learns_in_bf16:
        return None
    return fastest_precision(built.model) if accelerator_of(settings) == "cpu" else "32-true"


def _make_trainer(
    built: Namespace,
    given: Sequence[Callback],
    checkpoints: RunCheckpoints,
    metrics: MetricsFile,
    precision: str | None,
) -> Trainer:
    settings: dict[str, Any] = dict(vars(built.trainer))
    callbacks: list[Callback] = [*given, *([StepBudget(built.total_steps)] if built.total_steps else [])]
    callbacks.append(LambdaCallback(on_train_start=lambda _, method: _notice_masks(built.data, method)))
    has_own_bar = any(
        isinstance(callback, ProgressBar) for callback in [*as_list(settings["callbacks"]), *given]
    )
    if settings["enable_progress_bar"] is not False and not has_own_bar:
        callbacks.append(StepProgressBar())
    if settings["enable_checkpointing"] is not False:
        callbacks.append(checkpoints)
    epochs = -1 if settings["max_epochs"] is None else settings["max_epochs"]
    loggers = [metrics, *as_list(settings["logger"])]
    # A bar that is given here shows nothing itself, and Lightning would refuse it with bars off.
    settings |= {"enable_progress_bar": True} if any(isinstance(each, ProgressBar) for each in given) else {}
    settings["precision"] = precision or settings["precision"]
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
        if trainer.precision == "bf16-mixed" and not resumes:
            print("Hidden layers multiply in bf16. For float32, add --trainer.precision=32-true.", flush=True)
        if isinstance(data, OfflineDataModule):
            print(data, flush=True)
        elif demonstrations := getattr(data, "demonstrations", None):
            print(demonstrations, flush=True)
        if isinstance(data, TaskDataModule) and data.cuts.applies:
            print(data.cuts.rule(), flush=True)
    is_plain = trainer.precision == "32-true" and trainer.strategy.root_device.type == "cpu"
    try:
        with fastest_products(model) if is_plain and not model.compile_losses else nullcontext():
            trainer.fit(model, data, ckpt_path=last if resumes else None)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        restoring = resumes and checkpoints in trainer.checkpoint_callbacks and not checkpoints.is_restored
        if isinstance(error, LightmetaError) or not restoring:
            raise
        raise CheckpointError(
            f"Cannot continue from {last}, which is damaged or another run's. {brief(error)}"
        ) from error


def _report(
    trainer: Trainer, model: Method, data: LightningDataModule, folder: Path, pictures: Pictures
) -> None:
    if simulator := evaluation_of(data):
        trainer.test(model, data, verbose=False)
    if trainer.is_global_zero:
        if simulator and "test" in model.scores:
            result = report_results(model, simulator, pictures.traces, folder)
        else:
            result = write_results(folder, model, None, {}, None, None)
            print("Without a simulator, the agent is unscored: nothing shows that it works.")
            print("`lightmeta test --ckpt_path FILE --data.env=NAME` scores it.")
        print(f"{model.env_steps:,} env steps and {model.updates:,} updates in {model.seconds:,.0f} s.")
        if model.env_steps <= getattr(model, "warmup_steps", -1):
            print("The run ended within model.warmup_steps, before it began to learn. Raise total_steps.")
        total = model.seconds or 1
        shares = (f"{seconds / total:.0%} {phase}" for phase, seconds in model.seconds_by_phase.items())
        print(f"Of that time: {', '.join(shares)}.")
        if model.acts:
            print(about_rewards(model.spec))
        print(f"The results and checkpoints are in {folder}")
        print_verdicts(result, baseline_contest(model, simulator))
