"""The bases of families and simulators that change one thing about another."""

from collections.abc import Sequence

import gymnasium
import numpy as np
from torch import Tensor

from lightmeta.envs.family import Simulator, TaskFamily
from lightmeta.envs.tasks import Task
from lightmeta.spec import Spec


class DerivedFamily(TaskFamily):
    """Starts out with all the settings and tasks of ``base``."""

    def __init__(self, base: TaskFamily) -> None:
        self.base = base
        for name in TaskFamily.__annotations__:
            setattr(self, name, getattr(base, name))

    def sample_task(self, rng: np.random.Generator) -> Task:
        return self.base.sample_task(rng)

    def sample_held_out_task(self, rng: np.random.Generator) -> Task:
        return self.base.sample_held_out_task(rng)

    def check_task(self, task: Task) -> None:
        self.base.check_task(task)

    def spaces(self) -> Spec:
        return self.base.spaces()

    def read_as(self, model: Spec) -> None:
        self.base.read_as(model)

    def share_among(self, devices: int) -> None:
        self.base.share_among(devices)

    def simulator_size(self, trials: int) -> int:
        return self.base.simulator_size(trials)

    def rendering_env(self) -> gymnasium.Env:
        return self.base.rendering_env()

    def close(self) -> None:
        self.base.close()


class DerivedSimulator(Simulator):
    def __init__(self, base: Simulator) -> None:
        self.base, self.resets_together, self.seed_limit = base, base.resets_together, base.seed_limit
        self.skips_rows = base.skips_rows

    @property
    def restarted(self) -> np.ndarray | None:  # type: ignore[override]
        return self.base.restarted

    @property
    def reports_info(self) -> bool:
        return self.base.reports_info

    @reports_info.setter
    def reports_info(self, wanted: bool) -> None:
        self.base.reports_info = wanted

    def change_tasks(self, tasks: Sequence[Task], rows: np.ndarray) -> None:
        self.base.change_tasks(tasks, rows)

    def reset(self, rows: np.ndarray) -> Tensor:
        return self.base.reset(rows)

    def action_mask(self) -> Tensor | None:
        return self.base.action_mask()

    def close(self) -> None:
        self.base.close()
