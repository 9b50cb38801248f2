"""The part of every method that scores held-out trials and writes to the loggers."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from tensordict import TensorDict
from torch import Tensor

from lightmeta.spec import Spec, Steps
from lightmeta.training import internals
from lightmeta.training.randomness import separate_streams
from lightmeta.training.ranks import Ranks
from lightmeta.training.resumable import Progress, ResumableModule
from lightmeta.training.scores import RunningMeans, Scores, TrialScores
from lightmeta.training.stopwatch import Stopwatch


class EvaluatedModule(ResumableModule):
    """Scores the trials that the DataModule collects for validation and testing.

    Attributes:
        acts: False for a model that has no policy to score, such as a VAE. Its held-out losses stand in.
        scores: The latest ``Scores`` of the ``val`` and the ``test`` split.
        losses: The latest means of ``held_out_losses`` on each of those.
    """

    acts = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.scores: dict[str, Scores] = {}
        self.losses: dict[str, dict[str, float]] = {}
        self._trial_scores = TrialScores()
        self._batch_losses: list[tuple[int, dict[str, float]]] = []
        self._means = RunningMeans()

    def held_out_losses(self, trials: Steps) -> Mapping[str, Tensor]:
        """Losses to report on validation and test ``trials [trials, time]``, each a mean over the trials."""
        return {}

    def summary(self, split: str) -> dict[str, float]:
        """The latest results on ``val`` or ``test``, under the names that the logs use."""
        return (self.scores[split].summary() if self.acts else {}) | self.losses[split]

    def validation_step(self, trials: TensorDict, batch_idx: int) -> None:
        self._evaluate(trials, batch_idx)

    def test_step(self, trials: TensorDict, batch_idx: int) -> None:
        self._evaluate(trials, batch_idx)

    def _evaluate(self, trials: TensorDict, batch_idx: int) -> None:
        with self._stopwatch.timing("evaluating"):
            self._trial_scores.update(trials)
            if not len(trials):
                return
            with separate_streams(batch_idx * self.trainer.world_size + self.global_rank, self.device):
                losses = self.held_out_losses(Steps.from_trials(trials))
            self._batch_losses.append((len(trials), {name: float(loss) for name, loss in losses.items()}))

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def _finish_evaluation(self, split: str) -> None:
        if not self._trial_scores.update_called:
            return  # A subclass has its own evaluation.
        scores, losses = self._trial_scores.scores(), self._mean_losses()
        self._trial_scores.reset()
        if self.trainer.sanity_checking:
            return
        self.scores[split], self.losses[split] = scores, losses
        summary = {f"{split}/{name}": value for name, value in self.summary(split).items()}
        # For callbacks that monitor a value, and for what Trainer.validate and Trainer.test return.
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        self.log_dict(summary, logger=False if fitting else None, sync_dist=self.trainer.world_size > 1)
        if fitting:
            self._write_to_loggers(summary)

    def _mean_losses(self) -> dict[str, float]:
        """Each loss over every rank's batches, and their sum as ``loss``."""
        shared = Ranks(self.trainer.world_size).share(self._batch_losses)
        batches, self._batch_losses = [batch for rank in shared for batch in rank], []
        total = sum(size for size, _ in batches)
        means = {name: sum(size * each[name] for size, each in batches) / total for name in batches[0][1]}
        return {"loss": sum(means.values()), **means} if means else {}

    def on_train_epoch_end(self) -> None:
        shared = self._ranks.share(self._means.means())
        means = {name: fmean(rank[name] for rank in shared if name in rank) for name in shared[0]}
        self._write_to_loggers(self._offer_to_callbacks(means))
        self._means.clear()

    def _offer_to_callbacks(self, means: dict[str, float]) -> dict[str, float]:
        """Let callbacks monitor training's ``means``, under the names that this returns."""
        named = {f"train/{name}": mean for name, mean in means.items()}
        # self.log would take a third of a millisecond for each.
        values = torch.tensor(list(named.values()), device=self.device)
        self.trainer.callback_metrics.update(zip(named, values.unbind(), strict=True))
        return named

    def _write_to_loggers(self, values: dict[str, Any]) -> None:
        # Not through self.log, whose step counts batches and passes through float32.
        counters = {"env_steps": self.env_steps, "updates": self.updates, "seconds": round(self.seconds, 2)}
        for logger in self.trainer.loggers:
            logger.log_metrics({**counters, **values}, step=self.env_steps)
            logger.save()

    def _pack_results(self) -> dict[str, Any]:
        return {
            "counters": (self.env_steps, self.updates),
            "seconds": self.seconds_by_phase,
            "scores": {split: tuple(scores) for split, scores in self.scores.items()},
            "losses": self.losses,
        }

    def _unpack_results(self, trainer: Trainer, results: dict[str, Any]) -> None:
        self.trainer = trainer
        if trainer.state.fn == TrainerFn.FITTING:
            # The updates that were still due need the workers' stores, which have ended with them.
            self._progress, self._stopwatch = Progress(*results["counters"]), Stopwatch(results["seconds"])
            internals.set_global_step(trainer, self.updates)
        self.scores = {split: Scores(*columns) for split, columns in results["scores"].items()}
        self.losses = results["losses"]


internals.return_from_workers(EvaluatedModule, EvaluatedModule._pack_results, EvaluatedModule._unpack_results)
