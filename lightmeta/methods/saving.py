"""How a method's run goes into a checkpoint or out of a worker process, and comes back."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

import lightmeta
from lightmeta import internals
from lightmeta.agents import Agent
from lightmeta.agents.probing import has_belief
from lightmeta.errors import ConfigError
from lightmeta.methods.estimating import Estimation, Instruments, apart, evaluating, needed_of
from lightmeta.replay.recent import RecentTrials
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps
from lightmeta.storage.checkpoint import (
    FORMAT_VERSION,
    KEY,
    check_format,
    read_checkpoint,
    rebuilding,
    require_intact,
    write_checkpoint,
)
from lightmeta.storage.earlier_default import has_relay
from lightmeta.storage.fine_tuning import take_weights
from lightmeta.storage.migrations import fit_weights, migrate_recipe
from lightmeta.storage.recipe import Rebuildable, arguments_of, construct_again, is_open, settings_in
from lightmeta.storage.trust import signature
from lightmeta.training.evaluation import Scores
from lightmeta.training.ranks import Ranks
from lightmeta.training.run_state import RunState, Stateful

# A shorter run has nothing worth deploying, so its monitor alone is not worth more steps of the simulator.
LEAST_STEPS_TO_WATCH = 5000
# Nor is it worth more than this share of the run's own steps, once there are trials enough for a threshold.
WATCHED_SHARE = 0.25


def _under_way(trainer: Trainer) -> Stateful | None:
    """Each rank has its own, and Lightning would save only the first's, and into every checkpoint."""
    return getattr(getattr(trainer, "datamodule", None), "under_way", None)


def _is_final(entry: dict[str, Any]) -> bool:
    """Whether its instruments are calibrated, or else an earlier release's, which stays as that wrote it."""
    return entry.get("has_flat_settings") or entry["calibrated"]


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
        entry["signature"] = signature(entry)
        entry |= method.instruments().to_dict()
        entry["task_rules"] = getattr(data, "task_rules", {})
        entry["precision"] = method.trainer.precision
        entry["calibrated"] = self.estimation.calibrated_at == self.run.progress
        if checkpoint.get("optimizer_states"):
            ahead = {"ahead": batch.state_dict()} if (batch := _under_way(method.trainer)) else {}
            entry["ranks"] = self.run.gather(method, recent=self.estimation.trials.state_dict(), **ahead)

    def read(self, checkpoint: dict[str, Any]) -> None:
        trainer = internals.attached_trainer(self.method)
        if trainer and trainer.ckpt_path:
            require_intact(trainer.ckpt_path)
        check_format(checkpoint, "The checkpoint")
        entry = checkpoint[KEY]
        if resumes := bool(trainer and trainer.state.fn == TrainerFn.FITTING):
            self._read_as(Spec.from_dict(entry["spec"]), checkpoint)
        fit_weights(checkpoint, entry, self.method)
        if trainer and resumes:
            self.run.restore(entry, trainer.world_size)
            mine = entry["ranks"][trainer.global_rank]
            self.estimation.restore(entry, mine.get("recent"), self.run.progress)
            if _is_final(entry):
                self.estimation.calibrated_at = self.run.progress
            if (data := getattr(trainer, "datamodule", None)) and hasattr(data, "task_rules"):
                data.task_rules = entry["task_rules"]
            if ahead := _under_way(trainer):
                ahead.load_state_dict(mine.get("ahead", {}))
        else:
            self.estimation.restore(entry)
        self.run.loaded_steps = entry["progress"]["env_steps"]

    def _read_as(self, stored: Spec, checkpoint: dict[str, Any]) -> None:
        """Build the networks again if the checkpoint's read the env in another way, or have another form."""
        method, form = self.method, self._open_form(checkpoint)
        spec = replace(
            method.spec.read_as(stored),
            has_action_mask=method.spec.has_action_mask and stored.has_action_mask,
        )
        if spec != method.spec or form:
            trainer = internals.attached_trainer(method)
            with checks.tolerating(lambda _: True), rebuilding(checkpoint[KEY], ()):
                construct_again(method, form, spec=spec)
            # The constructor has made new ones.
            vars(self).update(vars(method._saving))  # noqa: SLF001
            if trainer:
                method.trainer = trainer
                method.setup("fit")

    def _open_form(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The checkpoint's ``form_settings``, where this method has left them open and has others."""
        method = self.method
        if not method.form_settings:
            return {}
        theirs = settings_in(migrate_recipe(checkpoint, checkpoint[KEY], type(method)))
        ours, given = settings_in(method.recipe()), arguments_of(method)
        # An earlier format's encoder may stand inside the relay that its migration has added.
        names = [
            name for name in method.form_settings if is_open(given.get(name)) or has_relay(theirs.get(name))
        ]
        return {name: theirs[name] for name in names if name in theirs and theirs[name] != ours.get(name)}

    def start_from(self, path: str | Path) -> None:
        checkpoint, method = read_checkpoint(path), self.method
        stored = Spec.from_dict(checkpoint[KEY]["spec"])
        if other := method.spec.difference(stored):
            raise ConfigError("init_from {0} has {1} {3}, but this env has {2}.".format(path, *other))
        self._read_as(replace(stored, has_action_mask=True), checkpoint)
        fresh = method.task_readers() if stored.task_fields != method.spec.task_fields else ()
        # Under other limits, their critics and multipliers begin anew.
        fresh = (*fresh, *["lagrangian"] * (dict(stored.limits).keys() != dict(method.spec.limits).keys()))
        take_weights(method, checkpoint, path, fresh)
        self.run.starts_trained = True

    def calibrate(self) -> None:
        """Fit the instruments of a run that has ended, to their errors in trials as a user's will be.

        Training trials cannot show those: they explore, and the memory has learned from them.
        """
        if not self._calibrates or self.estimation.calibrated_at == self.run.progress:
            return
        trainer, instruments = self.method.trainer, Instruments()
        try:
            instruments = self._calibrated() if trainer.is_global_zero else instruments
        finally:
            # Every rank uses them in the test.
            shared = Ranks(trainer.world_size).share(instruments.to_dict())[0]
        self.estimation.keep(Instruments.from_dict(shared), self.run.progress)

    def calibrate_file(self, path: Path) -> None:
        """The same for a checkpoint of this run, in place, unless that is done."""
        if not (self._calibrates and self.method.trainer.is_global_zero and path.exists()):
            return
        checkpoint = read_checkpoint(path)
        if _is_final(entry := checkpoint[KEY]):
            return
        if (entry["progress"]["env_steps"], entry["progress"]["updates"]) == self.estimation.calibrated_at:
            instruments = self.method.instruments()
        else:
            own = copy.deepcopy(self.method.state_dict())
            try:
                self.method.load_state_dict(checkpoint["state_dict"])
                instruments = self._calibrated()
            finally:
                self.method.load_state_dict(own)
        entry |= instruments.to_dict() | {"calibrated": True}
        write_checkpoint(checkpoint, path)

    @property
    def _calibrates(self) -> bool:
        return self.method.calibrates and self.method.acts

    def _calibrated(self) -> Instruments:
        method, spec, device = self.method, self.method.spec, self.method.device
        data: Any = getattr(method.trainer, "datamodule", None)
        simulator, unseen, baseline = getattr(data, "evaluation", data), RecentTrials(), RecentTrials()
        watches, probe = spec.vector_size and self.run.env_steps >= LEAST_STEPS_TO_WATCH, None

        def play(agent: Agent, kept: RecentTrials) -> None:
            steps = math.inf if probes else WATCHED_SHARE * self.run.env_steps
            batches = simulator.calibration_trials(agent, spec, device, steps)
            kept.fill(needed_of(Steps.from_trials(each), spec) for each in batches)

        with method.timing("evaluating"), evaluating(method), apart(device):
            probes = spec.task_fields and has_belief(method.remembering_agent(), device)
            if hasattr(simulator, "calibration_trials") and (probes or watches):
                play(method.agent(), unseen)
                if watches and (controller := simulator.baseline_in_view()):
                    play(controller, baseline)
            if probes:
                probe = self.estimation.fitted_probe(method.remembering_agent(), device, unseen)
            return Instruments(
                probe, self.estimation.fitted_monitor(spec, self.run.env_steps, unseen, baseline)
            )

    def results_of_worker(self) -> dict[str, Any]:
        """What rank 0 of a forked or spawned run sends to the caller's process, as plain data."""
        scores = {split: tuple(scores) for split, scores in self.method.scores.items()}
        measured = {"scores": scores, "losses": self.method.losses, "costs": self.method.costs}
        return self.run.counters() | measured | self.method.instruments().to_dict()

    def take_results_of_worker(self, trainer: Trainer, results: dict[str, Any]) -> None:
        self.method.trainer, self.method.losses, self.method.costs = (
            trainer,
            results["losses"],
            results["costs"],
        )
        self.method.scores = {split: Scores(*columns) for split, columns in results["scores"].items()}
        if trainer.state.fn == TrainerFn.FITTING:
            self.run.set_counters(results)
            self.estimation.restore(results)
            self.run.backlog = {}  # Those updates need the workers' stores, which have ended with them.
            internals.set_global_step(trainer, self.run.updates)
