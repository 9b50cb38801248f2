"""Task families. A simulator that is not a Gymnasium env derives from these."""

from lightmeta.envs.family import Outcome, Simulator, TaskFamily

__all__ = ["Outcome", "Simulator", "TaskFamily"]
