"""Keeping a method's probe of the task up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightmeta.agents import Agent
from lightmeta.agents.probing import fit_probe
from lightmeta.nn.inference.probe import TaskProbe
from lightmeta.replay.recent import RecentTrials
from lightmeta.spec import Steps
from lightmeta.training.randomness import separate_streams


class Estimation:
    """The latest training trials, and a probe that is fitted to them whenever it is wanted and out of date.

    It lies outside the method's weights, optimizer and random streams, so it cannot change what is learned.
    """

    def __init__(self) -> None:
        self.trials = RecentTrials()
        self._probe: TaskProbe | None = None
        self._fitted_at: tuple[int, int] | None = None

    @torch.no_grad()
    def probe(self, agent: Agent, progress: tuple[int, int], device: torch.device) -> TaskProbe | None:
        """That for ``agent``, which has trained for ``progress``: its env steps and its updates."""
        if len(self.trials) and progress != self._fitted_at:
            trials: Steps = self.trials.joined().map(lambda column: column.to(device))
            with separate_streams(0, device), torch.autocast(device.type, enabled=False), _evaluating(agent):
                self._probe, self._fitted_at = fit_probe(agent, trials), progress
        return self._probe

    def restore(self, probe: dict[str, Any] | None, trials: dict[str, Any] | None = None) -> None:
        """Take up the ``state_dict`` of a probe, and that of the trials if the run goes on."""
        self._probe, self._fitted_at = TaskProbe(probe) if probe else None, None
        self.trials.load_state_dict(trials or {"batches": []})


@contextmanager
def _evaluating(agent: Agent) -> Iterator[None]:
    modes = {module: module.training for module in agent.modules()}
    agent.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
