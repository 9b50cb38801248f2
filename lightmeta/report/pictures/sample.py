"""The register of pictures, and the test trials that they are drawn from."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensordict import TensorDict
from torch import Tensor

from lightmeta.data import TaskDataModule
from lightmeta.functional.sequences import episode_index
from lightmeta.methods import Method
from lightmeta.report.figures.behaviour import Trial
from lightmeta.report.traces import Traces
from lightmeta.spec import Steps

Figures = Iterator[tuple[str, Figure]]

SHOWN_TRIALS = 4


Picture = Callable[[Any, "Sample"], Figures]

# What is drawn of each class of method, and so of its subclasses.
PICTURES: defaultdict[type[Method], list[Picture]] = defaultdict(list)


def picture_of(*methods: type[Method]) -> Callable[[Picture], Picture]:
    """Register a function of a trained method and a ``Sample``, which yields named figures."""

    def register(picture: Picture) -> Picture:
        for method in methods:
            PICTURES[method].append(picture)
        return picture

    return register


class Sample:
    """The whole test's ``traces``, and one batch of its trials, which is played if a picture asks."""

    def __init__(
        self, method: Method, data: TaskDataModule, mark_training_tasks: bool, traces: Traces | None = None
    ) -> None:
        self.method, self.data, self.mark_training_tasks = method, data, mark_training_tasks
        self.traces = traces

    @cached_property
    def _batch(self) -> TensorDict:
        return self.data.evaluation_trials(self.method.agent(), "test", device=self.method.device)

    @cached_property
    def trials(self) -> Steps:
        """All of them, ``[trials, time]``."""
        return Steps.from_trials(self._batch)

    @cached_property
    def _rows(self) -> list[int]:
        spec, trials = self.data.spec, self.trials
        keys = trials.task[:, 0] if spec.has_tasks and spec.task_size else trials.reward[:, :1]
        _, distinct = np.unique(array(keys), axis=0, return_index=True)
        count = min(SHOWN_TRIALS, len(distinct))
        return distinct[((np.arange(count) + 0.5) * len(distinct) / count).astype(int)].tolist()

    @cached_property
    def shown(self) -> Steps:
        """A few with unlike tasks, chosen without a look at how the agent did."""
        return self.trials[self._rows]

    @cached_property
    def paths(self) -> list[Trial]:
        """Those on their scenes, if the family has any."""
        family, tasks = self.data.family, self.data.tasks["test"]
        if family.scene(tasks[0]) is None:
            return []
        paths = []
        for row, index in enumerate(self._batch["task_id"][self._rows, 0]):
            steps = self.shown[row][self.shown.valid[row].bool()]
            places = family.position(steps.observation), family.position(steps.next_observation)
            if scene := family.scene(tasks[index]):
                paths.append(Trial(scene, *map(array, [*places, episode_index(steps.episode_start)])))
        return paths


def array(values: Tensor) -> np.ndarray:
    return values.float().cpu().numpy()


def on_valid(values: Tensor, trials: Steps) -> np.ndarray:
    """``values [trials, time]``, with NaN on the padding."""
    return array(values.where(trials.valid.bool(), float("nan")))
