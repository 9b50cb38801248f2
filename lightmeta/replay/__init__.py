"""Stores of experience. They live on the training device, and sampling never reads from it."""

from lightmeta.replay.trials import Replay

__all__ = [
    "Replay",
]
