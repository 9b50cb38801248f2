"""A batched family, of whose observations the agent sees only a part."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightmeta.envs.adapters.fields import Hide, spec_of_spaces
from lightmeta.envs.derived import DerivedFamily, DerivedSimulator
from lightmeta.envs.family import Outcome, Simulator, TaskFamily
from lightmeta.envs.tasks import Task
from lightmeta.spec import Spec


class HidingFamily(DerivedFamily):
    """``base`` without the entries in ``hide``. Its scripted policies and its pictures would need those."""

    def __init__(self, base: TaskFamily, hide: Hide) -> None:
        super().__init__(base)
        self.can_relabel = False
        self._spaces = spec_of_spaces(base.observation_space, base.action_space, hide)
        whole = base.spaces()
        self._columns = [
            whole.columns(field.name).start + int(column)
            for field in self._spaces.observation_fields
            for column in np.isin(whole.field(field.name).entries, field.shown).nonzero()[0]
        ]

    def spaces(self) -> Spec:
        return self._spaces

    def simulator(self, num_envs: int, device: torch.device) -> Simulator:
        return _Hiding(self.base.simulator(num_envs, device), torch.tensor(self._columns, device=device))


class _Hiding(DerivedSimulator):
    def __init__(self, base: Simulator, columns: Tensor) -> None:
        super().__init__(base)
        self.columns = columns

    def start(self, tasks: Sequence[Task], seed: int) -> Tensor:
        return self.base.start(tasks, seed)[:, self.columns]

    def reset(self, rows: np.ndarray) -> Tensor:
        return self.base.reset(rows)[:, self.columns]

    def step(self, action: Tensor, rows: np.ndarray) -> Outcome:
        outcome = self.base.step(action, rows)
        return outcome._replace(observation=outcome.observation[:, self.columns])
