"""What every logger is told: the settings, and metrics against environment steps."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightmeta import internals
from lightmeta.storage.recipe import Rebuildable
from lightmeta.training.run_state import RunState


def log_settings(trainer: Trainer) -> None:
    """Give the constructors' arguments as hyperparameters, unless the method has saved its own."""
    method, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
    assert isinstance(method, Rebuildable)
    if method.hparams or not trainer.enable_autolog_hparams:
        return
    settings = {"method": type(method).__name__, **method.recipe()["init_args"]}
    if isinstance(data, Rebuildable):
        settings["data"] = data.recipe()["init_args"]
    for logger in trainer.loggers:
        logger.log_hyperparams(settings)


class RunningMeans:
    """Averages the metrics of many updates on the device, so that logging reads it once."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, ...], tuple[Tensor, int]] = {}

    def add(self, names: tuple[str, ...], values: Tensor) -> None:
        total, count = self._totals.get(names, (0, 0))
        self._totals[names] = (values + total, count + 1)

    def means(self) -> dict[str, float]:
        return {
            name: value / count
            for names, (total, count) in self._totals.items()
            for name, value in zip(names, total.tolist(), strict=True)
        }

    def clear(self) -> None:
        self._totals.clear()


def offer_to_callbacks(trainer: Trainer, means: dict[str, float]) -> dict[str, float]:
    """Let callbacks monitor training's ``means``, under the names that this returns."""
    named = {f"train/{name}": mean for name, mean in means.items()}
    # self.log would take a third of a millisecond for each.
    values = torch.tensor(list(named.values()), device=trainer.lightning_module.device)
    trainer.callback_metrics.update(zip(named, values.unbind(), strict=True))
    return named


def write_to_loggers(trainer: Trainer, run: RunState, values: dict[str, float]) -> None:
    # Not through self.log, whose step counts batches and passes through float32.
    seconds = round(sum(run.stopwatch.read().values()), 2)
    for logger in trainer.loggers:
        row = {"env_steps": run.env_steps, "updates": run.updates, "seconds": seconds, **values}
        logger.log_metrics(row, step=run.env_steps)
        logger.save()


class _InEnvSteps:
    """A logger's ``log_metrics``, with Lightning's count of batches replaced. Any other step is kept."""

    def __init__(self, log: Callable[..., None], trainer: Trainer, env_steps: Callable[[], int]) -> None:
        self.log, self._trainer, self._env_steps = log, trainer, env_steps

    def __call__(self, metrics: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        if step is None or step == internals.default_log_step(self._trainer):
            step = self._env_steps()
        self.log(metrics, step=step, **options)


def count_env_steps(trainer: Trainer, env_steps: Callable[[], int]) -> None:
    # On the loggers themselves, because the stock monitors write to them directly.
    restore_loggers(trainer)
    for logger in trainer.loggers:
        vars(logger)["log_metrics"] = _InEnvSteps(logger.log_metrics, trainer, env_steps)


def restore_loggers(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(wrapper := logger.log_metrics, _InEnvSteps):
            del vars(logger)["log_metrics"]
            if logger.log_metrics != wrapper.log:
                vars(logger)["log_metrics"] = wrapper.log
