"""Pictures of a trained method, for the run folder and the loggers."""

from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lightmeta.callbacks.tracing import Tracing
from lightmeta.data.online import evaluation_of
from lightmeta.methods import Method
from lightmeta.storage.files import is_foreign, publishing
from lightmeta.training.randomness import separate_streams


class Pictures(Tracing):
    """After a test, draws what suits the method and the family into ``pictures/`` of the Trainer's folder.

    TensorBoard gets them too, as does any logger with a ``log_image`` method.

    Args:
        mark_training_tasks: Whether the picture of return against the task shows the training split's range.
        signals: Whether ``traces`` also hold raw observations and actions.
    """

    def __init__(self, *, mark_training_tasks: bool = True, signals: bool = False) -> None:
        super().__init__(signals=signals)
        self.mark_training_tasks = mark_training_tasks

    def on_test_end(self, trainer: Trainer, method: Method) -> None:
        # Matplotlib takes a while to import, and a mistake in a config should not wait for it.
        from lightmeta.report.pictures import Sample, draw

        source = trainer.datamodule  # type: ignore[attr-defined]
        data = evaluation_of(source)
        if not (trainer.is_global_zero and data and "test" in method.scores):
            return
        folder = Path(trainer.default_root_dir)
        # An earlier test's picture would pass for this one's.
        for path in [path for path in folder.glob("pictures/*.png") if not is_foreign(path, folder)]:
            path.unlink()
        with torch.no_grad(), separate_streams(0, method.device):
            sample = Sample(method, data, self.mark_training_tasks and data is source, self.traces)
            for name, figure in draw(sample):
                path = folder / "pictures" / f"{name}.png"
                with publishing(path, binary=True, root=folder) as file:
                    figure.savefig(file, format="png", dpi=100)
                for logger in trainer.loggers:
                    if isinstance(logger, TensorBoardLogger):
                        logger.experiment.add_figure(name, figure, method.env_steps, close=False)
                    elif hasattr(logger, "log_image"):
                        logger.log_image(name, [str(path)], step=method.env_steps)
