"""DataModules, whose batches are whole trials."""

from lightmeta.data.offline import OfflineDataModule
from lightmeta.data.online import TaskDataModule

__all__ = ["OfflineDataModule", "TaskDataModule"]
