"""How a method's run goes into a checkpoint or out of a worker process, and comes back."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

import lightmeta
from lightmeta import internals
from lightmeta.errors import ConfigError
from lightmeta.methods.estimating import Estimation
from lightmeta.settings import checks
from lightmeta.spec import Spec
from lightmeta.storage.checkpoint import FORMAT_VERSION, KEY, check_format, read_checkpoint, require_intact
from lightmeta.storage.fine_tuning import take_weights
from lightmeta.storage.migrations import rename_weights
from lightmeta.storage.recipe import Rebuildable, arguments_of
from lightmeta.storage.trust import signature
from lightmeta.training.evaluation import Scores
from lightmeta.training.run_state import RunState, Stateful


def _batch_ahead(trainer: Trainer) -> Stateful | None:
    """Each rank has its own, and Lightning would save only the first's, and into every checkpoint."""
    return getattr(getattr(trainer, "datamodule", None), "ahead", None)


class Saving:
    """Stores and restores a ``method``, with the state of its ``run`` and its ``estimation`` of the task."""

    def __init__(self, method: Any, run: RunState, estimation: Estimation) -> None:
        self.method, self.run, self.estimation = method, run, estimation

    def write(self, checkpoint: dict[str, Any]) -> None:
        method = self.method
        # A subclass's save_hyperparameters() would put the spec there, as a pickled object.
        checkpoint.pop(method.CHECKPOINT_HYPER_PARAMS_KEY, None)
        data = getattr(method.trainer, "datamodule", None)
        checkpoint[KEY] = entry = self.run.counters() | {
            "format": FORMAT_VERSION,
            "version": lightmeta.__version__,
            "spec": method.spec.to_dict(),
            "model": method.recipe(),
            "data": data.recipe() if isinstance(data, Rebuildable) else None,
        }
        entry["signature"], entry["probe"] = signature(entry), self._probe()
        if checkpoint.get("optimizer_states"):
            ahead = {"ahead": batch.state_dict()} if (batch := _batch_ahead(method.trainer)) else {}
            entry["ranks"] = self.run.gather(method, recent=self.estimation.trials.state_dict(), **ahead)

    def _probe(self) -> dict[str, Tensor] | None:
        return dict(probe.state_dict()) if (probe := self.method.task_probe()) else None

    def read(self, checkpoint: dict[str, Any]) -> None:
        trainer = internals.attached_trainer(self.method)
        if trainer and trainer.ckpt_path:
            require_intact(trainer.ckpt_path)
        check_format(checkpoint, "The checkpoint")
        entry = checkpoint[KEY]
        if trainer and trainer.state.fn == TrainerFn.FITTING:
            keeps_form = entry["progress"].get("starts_trained", False)
            self._read_as(Spec.from_dict(entry["spec"]), keeps_form=keeps_form)
            self.run.restore(entry, trainer.world_size)
            mine = entry["ranks"][trainer.global_rank]
            self.estimation.restore(entry.get("probe"), mine.get("recent"))
            if ahead := _batch_ahead(trainer):
                ahead.load_state_dict(mine.get("ahead", {}))
        else:
            self.estimation.restore(entry.get("probe"))
        self.run.loaded_steps = entry["progress"]["env_steps"]
        rename_weights(checkpoint["state_dict"], self.method.state_dict().keys())

    def _read_as(self, stored: Spec, *, keeps_form: bool) -> None:
        """Build the networks again if those of the checkpoint read the same env in another way.

        Args:
            keeps_form: Also if its env had tasks and this has none or others, which default parts follow.
        """
        method, form = self.method, ("has_tasks", "rewards_vary", "dynamics_vary") * keeps_form
        spec = replace(
            method.spec.read_as(stored),
            has_action_mask=method.spec.has_action_mask and stored.has_action_mask,
            **{name: getattr(stored, name) for name in form},
        )
        if spec != method.spec:
            trainer, arguments_of(method)["spec"] = internals.attached_trainer(method), spec
            with checks.tolerating(lambda _: True):
                type(method).__init__(method, **arguments_of(method))
            # The constructor has made new ones.
            vars(self).update(vars(method._saving))  # noqa: SLF001
            if trainer:
                method.trainer = trainer
                method.setup("fit")

    def start_from(self, path: str | Path) -> None:
        checkpoint, method = read_checkpoint(path), self.method
        stored = Spec.from_dict(checkpoint[KEY]["spec"])
        if other := method.spec.difference(stored):
            raise ConfigError("init_from {0} has {1} {3}, but this env has {2}.".format(path, *other))
        self._read_as(replace(stored, has_action_mask=True), keeps_form=True)
        fresh = method.task_readers() if stored.task_fields != method.spec.task_fields else ()
        take_weights(method, checkpoint, path, fresh)
        self.run.starts_trained = True

    def results_of_worker(self) -> dict[str, Any]:
        """What rank 0 of a forked or spawned run sends to the caller's process, as plain data."""
        scores = {split: tuple(scores) for split, scores in self.method.scores.items()}
        return self.run.counters() | {"scores": scores, "losses": self.method.losses, "probe": self._probe()}

    def take_results_of_worker(self, trainer: Trainer, results: dict[str, Any]) -> None:
        self.method.trainer, self.method.losses = trainer, results["losses"]
        self.method.scores = {split: Scores(*columns) for split, columns in results["scores"].items()}
        if trainer.state.fn == TrainerFn.FITTING:
            self.run.set_counters(results)
            self.estimation.restore(results["probe"])
            self.run.backlog = {}  # Those updates need the workers' stores, which have ended with them.
            internals.set_global_step(trainer, self.run.updates)
