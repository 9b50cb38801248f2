"""DataModules, whose batches are whole trials."""

from lightmeta.data.tasks import TaskDataModule

__all__ = ["TaskDataModule"]
