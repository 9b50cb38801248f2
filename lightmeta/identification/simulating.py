"""Running a simulator as the logged machine was run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents import Agent, Experience, State
from lightmeta.agents.exploration import DisturbedAgent
from lightmeta.data import TaskDataModule
from lightmeta.envs.tasks import Task, task_vectors
from lightmeta.identification.dynamics import Moves
from lightmeta.methods.advising import Teacher
from lightmeta.methods.controllers import ControllerAgent
from lightmeta.spec import Steps

# What is added to the logs' own noise, in turn: its deviation, and how many steps it lasts.
EXCITATIONS = ((0.0, 1), (0.05, 1), (0.0, 1), (0.1, 10))
MOST_NOISE = 0.3
# The simulated logs that calibrate, and the most steps in each.
CALIBRATING_LOGS, MOST_LOG_STEPS = 160, 512


class Playback(Agent):
    """Takes logged ``actions [n, size]`` again, from one of the rows ``starts`` on."""

    def __init__(self, actions: Tensor, starts: Tensor) -> None:
        super().__init__()
        self.actions, self.starts = actions, starts

    def initial_state(self, batch_size: int, device: torch.device) -> State:
        return {"row": self.starts[torch.randint(len(self.starts), (batch_size,))]}

    def act(self, state: State, observation: Tensor, *, deterministic: bool) -> Tensor:
        return self.actions[state["row"] % len(self.actions)]

    def observe(self, state: State, experience: Experience) -> State:
        return {"row": state["row"] + 1}


class Twin:
    """The simulator of ``data``, driven by its baseline or else by the actions of ``logs``.

    Args:
        logged: Some of the logs' trials, which show how noisily the baseline was followed.
    """

    def __init__(self, data: TaskDataModule, logs: Sequence[Moves], logged: Steps) -> None:
        self.data, self.rng, self.seed = data, np.random.default_rng(data.task_seed), 0
        whole = Moves.joined(logs)
        self.driver: Agent = Playback(whole.action, (whole.clock == 0).nonzero()[:, 0])
        self.noise, self.log_steps = (
            0.0,
            min(int(np.median([len(log.clock) for log in logs])), MOST_LOG_STEPS),
        )
        if data.baseline:
            self.driver = ControllerAgent(data.baseline, data.spec)
            gaps = (Teacher(self.driver).advice(logged) - logged.action)[logged.valid.bool()]
            # As a normal deviation, from the median, since saturated steps have no noise.
            self.noise = min(
                1.48 * float(gaps[:, : data.spec.actions.numbers].abs().nanmedian().nan_to_num()), MOST_NOISE
            )
        self._starts: list[Tensor] = []

    def _trials(self, tasks: Sequence[Task], more_noise: float = 0.0, steps: int = 1) -> TensorDict:
        agent = DisturbedAgent(self.driver, self.data.spec, self.noise + more_noise, steps)
        trials = self.data.trials_of(agent, tasks, self.seed)
        self.seed += len(tasks)
        self._starts.append(trials["observation"][:, 0])
        return trials

    def _tasks(self, count: int) -> list[Task]:
        return [self.data.sample_in_training_range(self.rng) for _ in range(count)]

    def training_moves(self, steps: int) -> tuple[Moves, Tensor]:
        """About so many ``steps``, and the task ``[steps, task_size]`` of each."""
        parts, tasks, taken = list[Moves](), [], 0
        count = max(
            self.data.family.parallel_envs, steps // self.data.spec.trial_steps // (4 * len(EXCITATIONS))
        )
        while taken < steps:
            trials = self._trials(self._tasks(count), *EXCITATIONS[len(parts) % len(EXCITATIONS)])
            parts.append(Moves.of(trials))
            tasks.append(trials["task"][trials["valid"]])
            taken += len(tasks[-1])
        self.trial_steps = taken / self.seed
        return Moves.joined(parts), torch.cat(tasks)

    def known_logs(self) -> tuple[list[Moves], Tensor]:
        """Logs as long as the real ones, and their tasks ``[logs, task_size]``."""
        tasks, repeats = self._tasks(CALIBRATING_LOGS), math.ceil(self.log_steps / self.trial_steps)
        trials = self._trials([task for task in tasks for _ in range(repeats)])
        logs = [
            Moves(*(column[: self.log_steps] for column in Moves.of(own))) for own in trials.split(repeats)
        ]
        return logs, task_vectors(tasks, self.data.spec.task_size, torch.device("cpu"))

    def episode_like(self, log: Moves, task: Any) -> Moves:
        """An episode in ``task``, from that start so far which is nearest to the ``log``'s first reading."""
        starts = torch.cat(self._starts)
        seed = int(((starts - log.observation[0]) / starts.std(0).clamp(min=1e-12)).norm(dim=1).argmin())
        driver = self.driver if self.data.baseline else Playback(log.action, torch.zeros(1, dtype=torch.long))
        return Moves.of(self.data.trials_of(driver, [task], seed))
