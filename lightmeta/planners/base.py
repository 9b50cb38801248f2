"""The base of every planner."""

from abc import ABC, abstractmethod
from typing import Any

from lightmeta.nn import Part


class Planner(Part, ABC):
    """An ``ActionPlanner``, which every method that plans takes, or a ``GoalPlanner`` for a ``TDM``."""

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The next plan."""
