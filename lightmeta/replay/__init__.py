"""Stores of experience. They live on the training device, and sampling never reads from it."""

from lightmeta.replay.sampling import HeldTrials, PrioritizedSampling, Sampling
from lightmeta.replay.trials import Replay

__all__ = ["HeldTrials", "PrioritizedSampling", "Replay", "Sampling"]
