"""Stores of experience. They live on the training device, and sampling never reads from it."""

from lightmeta.replay.trials import Replay
from lightmeta.replay.working_set import WorkingSet

__all__ = ["Replay", "WorkingSet"]
