"""How much of the plane training has seen."""

from lightning.pytorch import Callback, Trainer

from lightmeta.data.coverage import coverage, visits
from lightmeta.data.online import evaluation_of
from lightmeta.methods import Method
from lightmeta.replay import Replay


class StateCoverage(Callback):
    """Logs ``train/coverage`` after each epoch, for a method with replay and a family on a plane.

    It is exp(entropy) of the first device's replay over 16 × 16 cells, as a share of the cells.
    """

    def on_train_epoch_end(self, trainer: Trainer, method: Method) -> None:
        data = evaluation_of(trainer.datamodule)  # type: ignore[attr-defined]
        replay = getattr(method, "replay", None)
        if not (trainer.is_global_zero and data and isinstance(replay, Replay)):
            return
        if (shares := visits(replay, data.family, method.device)) is not None:
            for logger in trainer.loggers:
                logger.log_metrics({"train/coverage": coverage(shares)}, step=method.env_steps)
