"""The base of every planner."""

from lightmeta.nn import Part


class Planner(Part):
    """An ``ActionPlanner``, which every method that plans takes, or a ``GoalPlanner`` for a ``TDM``."""
