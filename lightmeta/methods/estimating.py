"""Keeping a method's probe of the task up to date."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn

from lightmeta.agents import Agent
from lightmeta.agents.probing import fit_probe, has_belief
from lightmeta.nn.inference.probe import LEAST_ERRORS, TaskProbe
from lightmeta.replay.recent import RecentTrials
from lightmeta.spec import Steps
from lightmeta.training.randomness import separate_streams

# Env steps and updates.
Progress = tuple[int, int]


class Estimation:
    """The latest training trials, and a probe that is fitted to them whenever it is wanted and out of date.

    It lies outside the method's weights, optimizer and random streams, so it cannot change what is learned.
    """

    def __init__(self) -> None:
        self.trials = RecentTrials()
        self._probe: TaskProbe | None = None
        self._fitted_at: Progress | None = None
        self.calibrated_at: Progress | None = None

    def probe(self, agent: Agent, progress: Progress, device: torch.device) -> TaskProbe | None:
        """That for ``agent``, which has trained for ``progress``."""
        if len(self.trials) and progress != self._fitted_at:
            self._probe, self._fitted_at = self.fitted(agent, device), progress
        return self._probe

    def keep(self, probe: TaskProbe | None, progress: Progress) -> None:
        """Let a calibrated ``probe`` stand until the agent trains on."""
        self._probe, self._fitted_at, self.calibrated_at = probe, progress, progress

    @torch.no_grad()
    def fitted(
        self, agent: Agent, device: torch.device, fresh: Iterable[TensorDict] = ()
    ) -> TaskProbe | None:
        """A new probe. If there are enough ``fresh`` trials, its spread is that of the errors in those."""
        with separate_streams(0, device), torch.autocast(device.type, enabled=False), evaluating(agent):
            if not (len(self.trials) and has_belief(agent, device)):
                return None
            unseen = RecentTrials()
            for trials in fresh:
                had = len(unseen)
                unseen.add(Steps.from_trials(trials))
                if len(unseen) < had + len(trials):
                    break  # It is full.
            known = self.trials.joined(unseen).map(lambda column: column.to(device))
            return fit_probe(agent, known, len(unseen) if len(unseen) >= LEAST_ERRORS else 0)

    def restore(
        self,
        probe: dict[str, Any] | None,
        trials: dict[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Take up the ``state_dict`` of a probe and, if the run goes on, its trials and its ``progress``."""
        self._probe, self._fitted_at = (TaskProbe(probe), progress) if probe else (None, None)
        self.calibrated_at = None
        self.trials.load_state_dict(trials or {"batches": []})


@contextmanager
def evaluating(agent: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in agent.modules()}
    agent.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
