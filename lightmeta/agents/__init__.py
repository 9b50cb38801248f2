"""What acts. One agent serves collection, evaluation and deployment."""

from lightmeta.agents.base import Agent, Experience, PolicyAgent, RandomAgent, ReactiveAgent, State
from lightmeta.agents.deployed import DeployedAgent

__all__ = [
    "Agent",
    "DeployedAgent",
    "Experience",
    "PolicyAgent",
    "RandomAgent",
    "ReactiveAgent",
    "State",
]
