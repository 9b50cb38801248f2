"""What acts. One agent serves collection, evaluation and deployment."""

from lightmeta.agents.base import Agent, Experience, ReactiveAgent, RecurrentAgent, State

__all__ = ["Agent", "Experience", "ReactiveAgent", "RecurrentAgent", "State"]
