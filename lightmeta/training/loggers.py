"""What every logger is told: the settings, and environment steps as its axis."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightmeta.recipe import Rebuildable
from lightmeta.training import internals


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
