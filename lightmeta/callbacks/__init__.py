"""Callbacks that the command line adds, and that suit a Trainer of your own."""

from lightmeta.callbacks.budget import StepBudget
from lightmeta.callbacks.coverage import StateCoverage
from lightmeta.callbacks.pictures import Pictures
from lightmeta.callbacks.progress import StepProgressBar

__all__ = ["Pictures", "StateCoverage", "StepBudget", "StepProgressBar"]
