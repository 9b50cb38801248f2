"""Planners: small searches over a model and a cost, batched over envs."""

from lightmeta.planners.actions import CEM, MPPI, ActionPlanner, GradientSearch, RandomShooting
from lightmeta.planners.base import Planner
from lightmeta.planners.direct import GoalChooser, GoalSampling
from lightmeta.planners.goal_model import GoalModel, GoalPlanner
from lightmeta.planners.graphs import DistilledSearch, GraphSearch, Subgoals
from lightmeta.planners.waypoints import Collocation, ImplicitShooting

__all__ = [
    "CEM",
    "MPPI",
    "ActionPlanner",
    "Collocation",
    "DistilledSearch",
    "GoalChooser",
    "GoalModel",
    "GoalPlanner",
    "GoalSampling",
    "GradientSearch",
    "GraphSearch",
    "ImplicitShooting",
    "Planner",
    "RandomShooting",
    "Subgoals",
]
