"""What acts. One agent serves collection, evaluation and deployment."""

from lightmeta.agents.base import Agent, Experience, ReactiveAgent, RecurrentAgent, State
from lightmeta.agents.exploration import EpsilonZGreedy, Exploration

__all__ = ["Agent", "EpsilonZGreedy", "Experience", "Exploration", "ReactiveAgent", "RecurrentAgent", "State"]
