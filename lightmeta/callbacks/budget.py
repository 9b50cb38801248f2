"""A limit in environment steps."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from lightmeta.methods import Method
from lightmeta.settings import checks


class StepBudget(Callback):
    """Stops training once ``total_steps`` environment steps are collected and learned from.

    A batch is always completed, so the last one can take a run past its budget.
    """

    def __init__(self, total_steps: int) -> None:
        checks.positive(total_steps=total_steps)
        self.total_steps = total_steps

    def on_fit_start(self, trainer: Trainer, method: Method) -> None:
        method.step_budget = self.total_steps
        self.on_train_batch_end(trainer, method)  # A resumed run may have spent it already.

    def on_train_batch_end(self, trainer: Trainer, method: Method, *_: Any) -> None:
        if method.env_steps >= self.total_steps and method.wants_trials:
            trainer.should_stop = True
