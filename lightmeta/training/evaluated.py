"""The part of every method that scores held-out trials and writes to the loggers."""

from typing import Any

from tensordict import TensorDict

from lightmeta.spec import Spec
from lightmeta.training.resumable import ResumableModule
from lightmeta.training.scores import RunningMeans, Scores, TrialScores


class EvaluatedModule(ResumableModule):
    """Scores the trials that the DataModule collects for validation and testing.

    Attributes:
        scores: The latest ``Scores`` of the ``val`` and the ``test`` split.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.scores: dict[str, Scores] = {}
        self._trial_scores = TrialScores()
        self._means = RunningMeans()

    def validation_step(self, trials: TensorDict, batch_idx: int) -> None:
        self._trial_scores.update(trials)

    def test_step(self, trials: TensorDict, batch_idx: int) -> None:
        self._trial_scores.update(trials)

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def _finish_evaluation(self, split: str) -> None:
        scores = self._trial_scores.scores()
        self._trial_scores.reset()
        if self.trainer.sanity_checking:
            return
        self.scores[split] = scores
        summary = {f"{split}/{name}": value for name, value in scores.summary().items()}
        # For callbacks that monitor a value. It is the same on every rank already.
        self.log_dict(summary, logger=False, sync_dist=self.trainer.world_size > 1)
        if split == "val":
            self._write_to_loggers(summary)

    def on_train_epoch_end(self) -> None:
        self._write_to_loggers({f"train/{name}": mean for name, mean in self._means.means().items()})
        self._means.clear()

    def _write_to_loggers(self, values: dict[str, Any]) -> None:
        # Not through self.log, whose step counts batches and passes through float32.
        counters = {"env_steps": self.env_steps, "updates": self.updates, "seconds": round(self.seconds, 2)}
        for logger in self.trainer.loggers:
            logger.log_metrics({**counters, **values}, step=self.env_steps)
            logger.save()
