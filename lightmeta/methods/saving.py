"""How a method goes into a checkpoint or out of a worker process, and comes back."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

import lightmeta
from lightmeta import internals
from lightmeta.errors import ConfigError
from lightmeta.methods.estimating import Estimation
from lightmeta.nn.inference.probe import TaskProbe
from lightmeta.spec import Spec
from lightmeta.storage.checkpoint import FORMAT_VERSION, KEY, check_format, read_checkpoint, require_intact
from lightmeta.storage.fine_tuning import take_weights
from lightmeta.storage.migrations import rename_weights
from lightmeta.storage.modules import load_module
from lightmeta.storage.recipe import Rebuildable, Recipe
from lightmeta.storage.trust import signature
from lightmeta.training.evaluation import Scores
from lightmeta.training.run_state import RunState, Stateful


def _batch_ahead(trainer: Trainer) -> Stateful | None:
    """Each rank has its own, and Lightning would save only the first's, and into every checkpoint."""
    return getattr(getattr(trainer, "datamodule", None), "ahead", None)


class Saving(Rebuildable, LightningModule):
    """The part of ``Method`` that is stored and loaded."""

    spec: Spec
    scores: dict[str, Scores]
    losses: dict[str, dict[str, float]]
    _run: RunState
    _estimation: Estimation

    def task_probe(self) -> TaskProbe | None:
        raise NotImplementedError

    def task_readers(self) -> Sequence[str]:
        """The attributes that read the true task. For other parameters, ``init_from`` leaves them fresh."""
        return ("normalizer.tasks",)

    def recipe(self) -> Recipe:
        recipe = super().recipe()
        return recipe | {"omitted": [name for name in recipe["omitted"] if name != "spec"]}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A subclass's save_hyperparameters() would put the spec there, as a pickled object.
        checkpoint.pop(self.CHECKPOINT_HYPER_PARAMS_KEY, None)
        data = getattr(self.trainer, "datamodule", None)
        checkpoint[KEY] = entry = self._run.counters() | {
            "format": FORMAT_VERSION,
            "version": lightmeta.__version__,
            "spec": self.spec.to_dict(),
            "model": self.recipe(),
            "data": data.recipe() if isinstance(data, Rebuildable) else None,
        }
        entry["signature"], entry["probe"] = signature(entry), self._stored_probe()
        if checkpoint.get("optimizer_states"):
            ahead = {"ahead": batch.state_dict()} if (batch := _batch_ahead(self.trainer)) else {}
            entry["ranks"] = self._run.gather(self, recent=self._estimation.trials.state_dict(), **ahead)

    def _stored_probe(self) -> dict[str, Tensor] | None:
        return dict(probe.state_dict()) if (probe := self.task_probe()) else None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = internals.attached_trainer(self)
        if trainer and trainer.ckpt_path:
            require_intact(trainer.ckpt_path)
        check_format(checkpoint, "The checkpoint")
        entry = checkpoint[KEY]
        if trainer and trainer.state.fn == TrainerFn.FITTING:
            self._read_as(
                Spec.from_dict(entry["spec"]), keeps_form=entry["progress"].get("starts_trained", False)
            )
            self._run.restore(entry, trainer.world_size)
            mine = entry["ranks"][trainer.global_rank]
            self._estimation.restore(entry.get("probe"), mine.get("recent"))
            if ahead := _batch_ahead(trainer):
                ahead.load_state_dict(mine.get("ahead", {}))
        else:
            self._estimation.restore(entry.get("probe"))
        self._run.loaded_steps = entry["progress"]["env_steps"]
        rename_weights(checkpoint["state_dict"], self.state_dict().keys())

    def _read_as(self, stored: Spec, *, keeps_form: bool) -> None:
        """Build the networks again if those of the checkpoint read the same env in another way.

        Args:
            keeps_form: Also if its env had tasks and this has none or others, which default parts follow.
        """
        spec = replace(
            self.spec.read_as(stored), has_action_mask=self.spec.has_action_mask and stored.has_action_mask
        )
        if keeps_form:
            spec = replace(
                spec,
                **{name: getattr(stored, name) for name in ("has_tasks", "rewards_vary", "dynamics_vary")},
            )
        if spec != self.spec:
            trainer, self._arguments["spec"] = internals.attached_trainer(self), spec
            type(self).__init__(self, **self._arguments)
            if trainer:
                self.trainer = trainer
                self.setup("fit")

    def init_from(self, path: str | Path) -> None:
        """Take a checkpoint's weights and statistics. The next fit is a new run that starts from those."""
        checkpoint = read_checkpoint(path)
        stored = Spec.from_dict(checkpoint[KEY]["spec"])
        if other := self.spec.difference(stored):
            raise ConfigError("init_from {0} has {1} {3}, but this env has {2}.".format(path, *other))
        self._read_as(replace(stored, has_action_mask=True), keeps_form=True)
        take_weights(
            self, checkpoint, path, self.task_readers() if stored.task_fields != self.spec.task_fields else ()
        )
        self._run.starts_trained = True

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        strict: bool = True,
        weights_only: Literal[True] = True,
        trust: Sequence[str] = (),
        **overrides: Any,
    ) -> Self:
        """Rebuild the saved method with its weights, unpickling no code.

        Called on a base class, it builds the class that was saved. Fitting the result starts a new run
        from these weights; ``Trainer.fit(ckpt_path=...)`` continues the old one.

        Args:
            checkpoint_path: The file.
            map_location: The device to put it on; the CPU by default.
            strict: Whether the saved weights must be exactly those of the class.
            weights_only: Lightning's argument. Reading is always that safe.
            trust: The modules that a checkpoint from someone else may import.
            **overrides: Constructor arguments that replace the saved ones.
        """
        method = load_module(cls, lightmeta.Method, checkpoint_path, strict, trust, **overrides)
        method._run.starts_trained = True  # noqa: SLF001
        return method.to(map_location or "cpu")

    def results_of_worker(self) -> dict[str, Any]:
        """What rank 0 of a forked or spawned run sends to the caller's process, as plain data."""
        scores = {split: tuple(scores) for split, scores in self.scores.items()}
        return self._run.counters() | {"scores": scores, "losses": self.losses, "probe": self._stored_probe()}

    def take_results_of_worker(self, trainer: Trainer, results: dict[str, Any]) -> None:
        self.trainer, self.losses = trainer, results["losses"]
        self.scores = {split: Scores(*columns) for split, columns in results["scores"].items()}
        if trainer.state.fn == TrainerFn.FITTING:
            self._run.set_counters(results)
            self._estimation.restore(results["probe"])
            self._run.backlog = {}  # Those updates need the workers' stores, which have ended with them.
            internals.set_global_step(trainer, self._run.updates)
