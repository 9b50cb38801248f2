"""Task families: the built-in ones, batched in torch where that is cheap, and any Gymnasium env."""

from lightmeta.envs.family import Task, TaskFamily
from lightmeta.envs.registry import make_family

__all__ = ["Task", "TaskFamily", "make_family"]
