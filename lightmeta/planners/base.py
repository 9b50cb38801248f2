"""The base of every planner."""

from lightmeta.nn import Part


class Planner(Part):
    """Either an ``ActionPlanner``, which every method that plans takes, or a ``GoalPlanner`` for a ``TDM``."""
