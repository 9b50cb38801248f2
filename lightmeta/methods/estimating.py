"""What a method knows of its plant beside its policy: a probe of the task, and a monitor of the range."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from lightmeta.agents import Agent
from lightmeta.agents.probing import fit_probe, has_belief
from lightmeta.nn.inference.monitor import Monitor
from lightmeta.nn.inference.monitor_fitting import calibrated, fit_monitor
from lightmeta.nn.inference.probe import LEAST_ERRORS, TaskProbe
from lightmeta.replay.recent import RecentTrials
from lightmeta.spec import Spec, Steps
from lightmeta.training.capture import repeated
from lightmeta.training.randomness import separate_streams

# Env steps and updates.
Progress = tuple[int, int]
# Without fresh trials, this share of the latest training trials sets the monitor's thresholds.
HELD_OUT = 0.25


class Instruments(NamedTuple):
    """What is deployed with an agent, and only watches it."""

    probe: TaskProbe | None = None
    monitor: Monitor | None = None

    def to_dict(self) -> dict[str, Any]:
        probe, monitor = self
        return {"probe": probe and dict(probe.state_dict()), "monitor": monitor and dict(vars(monitor))}

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Self:
        probe, monitor = entry.get("probe"), entry.get("monitor")
        return cls(TaskProbe(probe) if probe else None, Monitor(**monitor) if monitor else None)


class Estimation:
    """The latest training trials, and the ``Instruments`` that are fitted to them.

    The probe is fitted whenever it is wanted and out of date, and the monitor only as a run ends. They lie
    outside the method's weights, optimizer and random streams, so they cannot change what is learned.
    """

    def __init__(self) -> None:
        self.trials = RecentTrials()
        self._probe: TaskProbe | None = None
        self.monitor: Monitor | None = None
        self._fitted_at: Progress | None = None
        self.calibrated_at: Progress | None = None

    def take_in(self, trials: Steps, spec: Spec) -> None:
        self.trials.add(needed_of(trials, spec))

    def probe(self, agent: Agent, progress: Progress, device: torch.device) -> TaskProbe | None:
        """That for ``agent``, which has trained for ``progress``."""
        if len(self.trials) and progress != self._fitted_at:
            self._probe, self._fitted_at = self.fitted_probe(agent, device, RecentTrials()), progress
        return self._probe

    def keep(self, instruments: Instruments, progress: Progress) -> None:
        """Let calibrated ``instruments`` stand until the agent trains on."""
        self._probe, self.monitor = instruments
        self._fitted_at = self.calibrated_at = progress

    def fitted_probe(self, agent: Agent, device: torch.device, unseen: RecentTrials) -> TaskProbe | None:
        """A new probe. If there are enough ``unseen`` trials, its spread is that of the errors in those."""
        with apart(device), evaluating(agent):
            if not (len(self.trials) and has_belief(agent, device)):
                return None
            known = self.trials.joined(unseen).map(lambda column: column.to(device))
            return fit_probe(agent, known, len(unseen) if len(unseen) >= LEAST_ERRORS else 0)

    def fitted_monitor(
        self, spec: Spec, env_steps: int, unseen: RecentTrials, baseline: RecentTrials
    ) -> Monitor | None:
        """The monitor, with thresholds from the agent's ``unseen`` trials.

        It also learns from half of the ``baseline``'s, so that the flag clears under that controller too.
        """
        if not (spec.vector_size and len(self.trials) > 1):
            return self.monitor
        held, learned = RecentTrials(), RecentTrials()
        if len(baseline):
            theirs = baseline.joined()
            held.add(theirs[::2])
            learned.fill([theirs[1::2]] * (len(baseline) > 1))
        with apart(torch.device("cpu")):
            if len(unseen):
                monitor = self.monitor or fit_monitor(spec, self.trials.joined(learned), env_steps, repeated)
                return calibrated(monitor, unseen.joined(held))
            trials, last = self.trials.joined(), max(1, int(HELD_OUT * len(self.trials)))
            return self.monitor or calibrated(
                fit_monitor(spec, trials[:-last], env_steps, repeated), trials[-last:]
            )

    def restore(
        self, entry: Mapping[str, Any], trials: dict[str, Any] | None = None, progress: Progress | None = None
    ) -> None:
        """Take up stored ``Instruments`` and, if the run goes on, its trials and its ``progress``."""
        self._probe, self.monitor = Instruments.from_dict(entry)
        self._fitted_at, self.calibrated_at = progress if self._probe else None, None
        self.trials.load_state_dict(trials or {"batches": []})


def needed_of(trials: Steps, spec: Spec) -> Steps:
    """Only a probe needs the pixels."""
    size = spec.observation_size if spec.task_fields else spec.vector_size
    before, after = (each[..., :size] for each in (trials.observation, trials.next_observation))
    return replace(trials, observation=before, next_observation=after, advice=None, cost=None)


@contextmanager
def apart(device: torch.device) -> Iterator[None]:
    """Inside, nothing is learned, rounded or drawn from the run's random streams."""
    with torch.no_grad(), separate_streams(0, device), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def evaluating(agent: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in agent.modules()}
    agent.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
