"""What acts. One agent serves collection, evaluation and deployment."""

from lightmeta.agents.base import Agent, Experience, PolicyAgent, RandomAgent, ReactiveAgent, State
from lightmeta.agents.deployed import DeployedAgent
from lightmeta.agents.planners import CEM, MPPI, Planner

__all__ = [
    "CEM",
    "MPPI",
    "Agent",
    "DeployedAgent",
    "Experience",
    "Planner",
    "PolicyAgent",
    "RandomAgent",
    "ReactiveAgent",
    "State",
]
