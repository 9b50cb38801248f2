"""A family whose observations show the true task."""

import dataclasses
from collections.abc import Sequence

import gymnasium
import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.derived import DerivedFamily, DerivedSimulator
from lightmeta.envs.family import Controller, Outcome, Simulator, TaskFamily
from lightmeta.envs.tasks import Task
from lightmeta.errors import ConfigError
from lightmeta.settings.entries import task_entries
from lightmeta.spaces import Field
from lightmeta.spec import Scene, Spec

KEY = "true_task"


class TellingFamily(DerivedFamily):
    """``base``, with each number of the task in the observation, and a flag for each word that it can hold.

    Args:
        examples: Training tasks. Only what differs between them is shown.
    """

    def __init__(self, base: TaskFamily, examples: Sequence[Task]) -> None:
        super().__init__(base)
        self.can_relabel, rows = False, [_columns(task) for task in examples]
        names = sorted({name for row in rows for name in row})
        self.names = [name for name in names if len({row.get(name) for row in rows}) > 1]
        if not self.names:
            raise ConfigError("show_task needs tasks that differ, but this env has one. Set data.vary.")

    def spaces(self) -> Spec:
        return self._telling(self.base.spaces())

    def spec(self) -> Spec:
        return self._telling(self.base.spec())

    def _telling(self, spec: Spec) -> Spec:
        fields = spec.observation_fields
        if not all(field.keys and 0 not in field.tuples for field in fields):
            fields = tuple(map(_nested, fields))
        told = Field(name=KEY, shape=(len(self.names),))
        return dataclasses.replace(spec, observation_fields=(told, *fields), grid_shape=None)

    def vectors(self, tasks: Sequence[Task]) -> Tensor:
        """What is shown of ``tasks``, ``[tasks, size]``."""
        return torch.tensor([[row.get(name, 0.0) for name in self.names] for row in map(_columns, tasks)])

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        return _Telling(self.base.simulator(num_envs, device), self, device)

    def reference_controllers(self, spec: Spec) -> dict[str, Controller]:
        def untold(controller: Controller) -> Controller:
            return lambda observation, *rest: controller(observation[..., len(self.names) :], *rest)

        own = dataclasses.replace(spec, observation_fields=self.base.spaces().observation_fields)
        return {name: untold(each) for name, each in self.base.reference_controllers(own).items()}

    def scene(self, task: Task) -> Scene | None:
        return None

    def rendering_env(self) -> gymnasium.Env:
        raise ConfigError("An agent that is shown its task cannot be filmed.")


def _columns(task: Task) -> dict[str, float]:
    entries = task_entries(task).items()
    numbers = {name: float(value) for name, value in entries if isinstance(value, int | float)}
    return numbers | {f"{name}={value}": 1.0 for name, value in entries if name not in numbers}


def _nested(field: Field) -> Field:
    """``field``, as a part of the entry ``observation`` of a Dict."""
    path, tuples = ("observation", *field.keys), tuple(depth + 1 for depth in field.tuples)
    return dataclasses.replace(field, name=".".join(map(str, path)), path=path, tuples=tuples)


class _Telling(DerivedSimulator):
    def __init__(self, base: Simulator, family: TellingFamily, device: torch.device) -> None:
        super().__init__(base)
        self.family, self.device = family, device

    def _told(self, observation: Tensor) -> Tensor:
        return torch.cat([self.vectors, observation.to(self.vectors)], 1)

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        self.vectors = self.family.vectors(tasks).to(self.device)
        return self._told(self.base.start(tasks, seed))

    def change_tasks(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        self.vectors = self.family.vectors(tasks).to(self.device)
        super().change_tasks(tasks, rows)

    def reset(self, rows: np.ndarray) -> Tensor:
        return self._told(self.base.reset(rows))

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        outcome = self.base.step(action, rows)
        return outcome._replace(observation=self._told(outcome.observation))
