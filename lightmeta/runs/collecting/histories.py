"""The DataModule behind ``lightmeta collect``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from tensordict import TensorDict

from lightmeta.agents import Agent
from lightmeta.data.batches import training_batches
from lightmeta.data.collection import TrialCollector
from lightmeta.data.online import TaskDataModule
from lightmeta.envs.tasks import Task
from lightmeta.methods import Method
from lightmeta.training.randomness import draw_seed


class Histories(LightningDataModule):
    """Plays ``width`` trials of every task in each round, in the order of the tasks, and keeps them all.

    Attributes:
        rounds: Each round's trials, ``[tasks, width, time]``.
    """

    def __init__(self, data: TaskDataModule, tasks: Sequence[Task], width: int) -> None:
        super().__init__()
        self.family, self.tasks, self.width = data.family, tasks, width
        self.rounds: list[TensorDict] = []
        rows = len(tasks) * width
        self.collector = TrialCollector(data.family, data.spec, rows, torch.device("cpu"), tasks[0])

    def play(self, agent: Agent, shift: int = 0) -> TensorDict:
        """Let agent i act in task i + ``shift``. The result ``[tasks, width, time]`` is by task."""
        ids = np.roll(np.arange(len(self.tasks)), -shift).repeat(self.width).tolist()
        tasks = [self.tasks[index] for index in ids]
        trials = self.collector.collect(agent, tasks, ids, draw_seed(), deterministic=False)
        return trials.view(len(self.tasks), self.width, -1)[torch.arange(len(self.tasks)).roll(shift)]

    def train_dataloader(self) -> Any:
        return training_batches(self, 100, self._fresh_trials)

    def _fresh_trials(self, method: Method) -> TensorDict:
        self.rounds.append(self.play(method.collecting_agent()))
        return self.rounds[-1].flatten(0, 1)

    def close(self) -> None:
        self.collector.close()
        self.family.close()
