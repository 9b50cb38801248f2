"""Asking a teacher what it would have done in a learner's trials."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from lightmeta.agents import Agent
from lightmeta.agents.base import MASK
from lightmeta.agents.probing import relive
from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.spec import Steps

# A varied reading drifts by up to so many of its units, along a line through so many random points.
DRIFT, KNOTS = 0.5, 6


class Teacher:
    """An ``agent`` whose advice is wanted. It is a store, so a resumed run has the same one.

    Args:
        others: Networks that the agent calls but does not hold, as a greedy policy does its critic.
    """

    def __init__(self, agent: Agent, *others: nn.Module) -> None:
        self._agent, self._networks = agent, nn.ModuleList([agent, *others]).eval()
        self._seen = torch.empty(0, 0)

    def advice(self, trials: Steps) -> Tensor:
        """Its best action ``[trials, time, action_size]`` after each history in ``trials``."""
        agent, actions = self._agent, []
        for time, memory in zip(range(trials.valid.shape[1]), relive(agent, trials), strict=False):
            step = trials[:, time]
            # Padding is no reading, and a controller might fail on it.
            observation = step.observation.where(step.valid.bool().unsqueeze(1), trials.observation[:, 0])
            state = memory if step.action_mask is None else memory | {MASK: step.action_mask}
            actions.append(agent.act(agent.see(state, observation), observation, deterministic=True))
        return torch.stack(actions, 1)

    def lessons(self, trials: Steps, copies: int, normalizer: Normalizer) -> Steps:
        """``copies`` of ``trials`` whose readings drift apart, each with its advice.

        In its own few trials a controller leaves no lasting error, so they hide what it would do about one.
        Whole numbers stay as they are, and the others within what has been seen.
        """
        size = normalizer.vector_size
        readings = trials.observation[trials.valid.bool()][:, :size]
        seen = torch.cat([self._seen.to(readings.device).view(len(self._seen), size), readings])
        self._seen, is_real = torch.stack(seen.aminmax(dim=0)), (readings % 1 != 0).any(0)
        many = trials.map(lambda column: column.repeat_interleave(copies, 0))
        if size:
            (count, time), device = many.valid.shape, readings.device
            knots = torch.randn(count, size, KNOTS, device=device) + torch.randn(
                count, size, 1, device=device
            )
            drift = interpolate(knots, time + 1, mode="linear").mT
            drift = drift * DRIFT * torch.rand(count, 1, 1, device=device).square()
            for observation, own in (many.observation, drift[:, :-1]), (many.next_observation, drift[:, 1:]):
                numbers = observation[..., :size]
                moved = normalizer.raw_observation(normalizer.observation(numbers) + own)
                numbers.copy_(moved.clamp(*self._seen).where(is_real, numbers))
        return replace(many, advice=self.advice(many))

    def state_dict(self) -> dict[str, Any]:
        weights = {name: each.cpu() for name, each in self._networks.state_dict().items()}
        return {"weights": weights, "seen": self._seen.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._networks.load_state_dict(state["weights"])
        self._seen = state["seen"]
