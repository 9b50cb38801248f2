"""Keeping each step of a test."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from tensordict import TensorDict
from torch import Tensor

from lightmeta.agents.probing import estimates_along
from lightmeta.data.collection import join_trials
from lightmeta.data.online import evaluation_of
from lightmeta.functional.sequences import episode_index
from lightmeta.methods import Method
from lightmeta.nn.inference.monitor_fitting import flags_along
from lightmeta.report.traces import Traces
from lightmeta.spaces import Codec
from lightmeta.spec import INFO, Spec, Steps
from lightmeta.training.randomness import separate_streams
from lightmeta.training.ranks import Ranks

# Of a task with more numbers, the first are followed.
MOST_NUMBERS = 32
GROUPS = {"info": INFO, "task": "task.", "mean": "mean.", "std": "std.", "signals": "signals."}


class Tracing(Callback):
    """Notes each test step's reward, ``info``, true task, estimated task and flag.

    Args:
        signals: Also note raw actions, and observations other than images.

    Attributes:
        traces: Those of the latest test, on the first rank.
    """

    def __init__(self, *, signals: bool = False) -> None:
        self.signals = signals
        self.traces: Traces | None = None
        self._batches: list[tuple[int, dict[str, Tensor]]] = []

    def on_test_batch_end(
        self, trainer: Trainer, method: Method, _: Any, batch: Any, turn: int, *__: Any
    ) -> None:
        data = evaluation_of(trainer.datamodule)  # type: ignore[attr-defined]
        if data and method.acts and len(batch):
            with torch.no_grad(), separate_streams(0, method.device):
                columns = self._columns(method, data.spec, batch)
            self._batches.append((turn, {name: column.cpu() for name, column in columns.items()}))

    def _columns(self, method: Method, spec: Spec, batch: TensorDict) -> dict[str, Tensor]:
        steps, names = Steps.from_trials(batch), spec.task_names[:MOST_NUMBERS]
        columns = {name: batch[name] for name in ("valid", "task_id", "reward")}
        columns |= {name: column for name, column in batch.items() if name.startswith(INFO)}
        columns["episode"] = episode_index(steps.episode_start)
        columns["changed"] = steps.task_start.bool()
        columns["changed"][:, 0] = False
        columns |= {f"task.{name}": steps.task[..., index] for index, name in enumerate(names)}
        # The agent may have been trained on other parameters.
        places = {name: index for index, name in enumerate(method.spec.task_names) if name in names}
        if places and (probe := method.task_probe()):
            estimates = estimates_along(method.remembering_agent(), probe, steps, [*places.values()])
            for kind, values in zip(("mean", "std"), estimates, strict=True):
                columns |= {f"{kind}.{name}": values[..., index] for index, name in enumerate(places)}
        if monitor := method.instruments().monitor:
            with torch.autocast("cpu", enabled=False):
                columns["out_of_range"] = flags_along(monitor, steps.map(Tensor.cpu))
        if self.signals:
            columns |= _raw(spec.observations, steps.observation) | _raw(spec.actions, steps.action)
        return columns

    def on_test_epoch_end(self, trainer: Trainer, method: Method) -> None:
        everyone, self._batches = Ranks(trainer.world_size, trainer.global_rank).gather(self._batches), []
        batches = sorted((each for rank in everyone for each in rank or ()), key=lambda each: each[0])
        self.traces = None
        if batches:
            trials = join_trials([TensorDict(columns, columns["valid"].shape) for _, columns in batches])
            arrays = {name: column.numpy() for name, column in trials.items()}
            groups: dict[str, Any] = {
                kind: {
                    name.removeprefix(prefix): arrays.pop(name)
                    for name in [*arrays]
                    if name.startswith(prefix)
                }
                for kind, prefix in GROUPS.items()
            }
            self.traces = Traces(**arrays, **groups)


def _raw(codec: Codec, flat: Tensor) -> dict[str, Tensor]:
    """A column for each number of ``flat [trials, time, size]``, in the env's own units."""
    columns = {}
    for field, shown in codec.shown_values(flat.flatten(0, 1)):
        values = shown.unflatten(0, flat.shape[:2])
        name = ".".join([codec.what, *map(str, field.keys)])
        for column, entry in enumerate(field.shown):
            index = "".join(f"[{place}]" for place in np.unravel_index(entry, field.raw_shape))
            columns[f"signals.{name}{index}"] = values[..., column]
    return columns
