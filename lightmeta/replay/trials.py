"""A first-in, first-out store of whole trials."""

from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.functional import embedding

from lightmeta.errors import ConfigError
from lightmeta.functional.sequences import steps_around
from lightmeta.replay.sizes import covering
from lightmeta.spec import ADVICE, COST, Spec, Steps

MOST_CAPACITY = 10**10
_BEYOND = 2**62
_OBSERVATIONS = ("observation", "next_observation")
_MASKS = ("action_mask", "next_action_mask")


def random_below(bound: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Uniform integers below a bound that stays on the device."""
    # A bound is never 0, but a compiled CPU kernel also divides by the zeros that pad its vectors.
    return torch.randint(_BEYOND, shape, device=bound.device) % bound.clamp(min=1)


class Replay:
    """Keeps the valid steps of the latest trials, raw, and samples steps, tasks or trials.

    Steps are rows of one ring, so a sample is a single gather; pixels have a ring of bytes beside it. An
    index lists the live trials, sorted by task and then by age.
    It is rebuilt on the host when trials arrive, and read on the device.

    Args:
        capacity: The most steps that it holds.
        sharers: How many replays of this size share the machine's main memory.
        expected: How many steps the run will bring, if that is known. It reserves more only when they come.
        advised: Whether it keeps the steps' ``advice``.

    Attributes:
        reserved: The steps that it has memory for.
        trial_steps: The length of a sampled trial, which is enough for the longest that is held.
        episode_steps: The same for an episode.
    """

    def __init__(
        self,
        spec: Spec,
        capacity: int,
        device: torch.device,
        *,
        sharers: int = 1,
        expected: int | None = None,
        advised: bool = False,
    ) -> None:
        self.capacity, self.trial_steps, self.episode_steps = capacity, 0, 0
        self._limits = spec.trial_steps, spec.episode_steps
        self._require_room(1 if spec.open_ended else spec.trial_steps)
        self._vectors = {
            "observation": spec.vector_size,
            "action": spec.action_size,
            "next_observation": spec.vector_size,
            "task": spec.task_size,
        } | dict.fromkeys(_MASKS * spec.has_action_mask + (ADVICE,) * advised, spec.action_size)
        self._vectors |= {COST: len(spec.limits)} if spec.limits else {}
        self._scalars = ["reward", "terminated", "truncated", "episode_start", "dense_reward"]
        # Each row ends with how many steps of its episode come before it, and how many after.
        width = sum(self._vectors.values()) + len(self._scalars) + 2
        pixels = spec.observation_size - spec.vector_size
        self._rows, self._sharers = torch.empty(0, width, device=device), sharers
        self._pixels = torch.empty(0, 2, pixels, dtype=torch.uint8, device=device)
        self._written = 0
        # One row for each live trial, oldest first: where it starts in the stream, its length, its task.
        self._trials = np.zeros((0, 3), dtype=np.int64)
        self._counts = torch.zeros(3, dtype=torch.long, device=device)
        self._step_count, self._trial_count, self._task_count = self._counts
        self._reserve(capacity if capacity > MOST_CAPACITY else min(capacity, expected or capacity))

    def _reserve(self, steps: int) -> None:
        """Make room for ``steps``. The index must be rebuilt after it."""
        device, held = self._rows.device, min(self._written, len(self._rows))
        _require_memory(
            steps * (4 * self._rows.shape[1] + 2 * self._pixels.shape[2] + 3 * 8), device, self._sharers
        )
        rows, pixels = (ring.new_empty(steps, *ring.shape[1:]) for ring in (self._rows, self._pixels))
        rows[:held], pixels[:held] = self._rows[:held], self._pixels[:held]
        self._rows, self._pixels, self.reserved, self._indexed = rows, pixels, steps, 0
        self._steps_before = torch.full((steps + 1,), _BEYOND, device=device)
        self._row_offset = torch.empty(steps, dtype=torch.long, device=device)
        self._first_of_task = torch.full((steps + 1,), _BEYOND, device=device)

    def _make_room(self, written: int) -> None:
        if (need := min(written, self.capacity)) > self.reserved:
            self._reserve(min(covering(self.reserved, need), self.capacity))

    def _require_room(self, steps: int) -> None:
        if self.capacity < steps:
            raise ConfigError(
                f"replay_capacity leaves {self.capacity} steps for each device, but one trial has up to "
                f"{steps}. Raise it."
            )

    def __len__(self) -> int:
        """The number of steps held."""
        return int(self._trials[:, 1].sum())

    @property
    def trial_count(self) -> Tensor:
        """The number of trials held, on the device."""
        return self._trial_count

    def add(self, trials: Steps, task_ids: Tensor) -> None:
        """Store ``trials [trials, time]``. A negative entry of ``task_ids [trials]`` is a task of its own."""
        valid, lengths = trials.valid.bool(), trials.valid.sum(1).long().cpu().numpy()
        self._require_room(lengths.max())
        columns = [getattr(trials, name)[..., :size] for name, size in self._vectors.items()]
        columns += [getattr(trials, name).unsqueeze(-1) for name in self._scalars]
        before, after = steps_around(trials.episode_start, trials.valid)
        columns.append(torch.stack([before, after], -1))
        rows = torch.cat([column[valid] for column in columns], -1)
        starts = self._written + lengths.cumsum() - lengths
        ids = task_ids.cpu().numpy()
        self._make_room(self._written + len(rows))
        self._written += len(rows)

        rows = rows[-self.capacity :]
        positions = torch.arange(self._written - len(rows), self._written, device=rows.device)
        self._rows[positions % self.capacity] = rows
        images = [getattr(trials, name)[..., self._vectors[name] :].byte() for name in _OBSERVATIONS]
        self._pixels[positions % self.capacity] = torch.stack(images, 2)[valid][-self.capacity :]
        added = np.stack([starts, lengths, np.where(ids < 0, -1 - starts, ids)], 1)
        everything = np.concatenate([self._trials, added])
        self._trials = everything[everything[:, 0] >= self._written - self.capacity]
        self._rebuild_index()
        self._fit_widths(int((before * valid).max()) + 1)

    def drop_latest(self, count: int) -> None:
        """Forget the last ``count`` trials. An ``add`` of at least as many steps must follow."""
        self._written, self._trials = int(self._trials[-count:][0, 0]), self._trials[:-count]

    def _fit_widths(self, longest_new_episode: int) -> None:
        self.trial_steps = min(covering(self.trial_steps, int(self._trials[:, 1].max())), self._limits[0])
        if longest_new_episode > self.episode_steps:
            self.episode_steps = covering(self.episode_steps, longest_new_episode)
        self.episode_steps = min(self.episode_steps, self.trial_steps, self._limits[1])

    def _index_order(self) -> np.ndarray:
        return np.argsort(self._trials[:, 2], kind="stable")

    def _rebuild_index(self) -> None:
        starts, lengths, tasks = self._trials[self._index_order()].T
        steps_before = np.concatenate([[0], lengths.cumsum()])
        first_of_task = np.diff(tasks, prepend=-_BEYOND, append=_BEYOND).nonzero()[0]
        self._steps_before[len(steps_before) : self._indexed + 1] = _BEYOND
        self._first_of_task[len(first_of_task) : self._indexed + 1] = _BEYOND
        self._indexed = len(tasks)
        for index, values in [
            (self._steps_before, steps_before),
            (self._row_offset, starts - steps_before[:-1]),
            (self._first_of_task, first_of_task),
            (self._counts, np.array([steps_before[-1], len(tasks), len(first_of_task) - 1])),
        ]:
            index[: len(values)] = torch.from_numpy(values)

    def _draw_trials(self, count: int) -> Tensor:
        return random_below(self._trial_count, (count,))

    def sample_places(self, count: int) -> Tensor:
        """Handles ``[count]`` of stored steps, drawn with replacement. They last until the next ``add``."""
        return random_below(self._step_count, (count,))

    def sample_tasks(self, count: int) -> Tensor:
        """Handles ``[count]`` of stored tasks, drawn with replacement. They last until the next ``add``."""
        return random_below(self._task_count, (count,))

    def sample_steps(self, count: int) -> Steps:
        """``[count]`` steps, uniformly from everything held."""
        return self._read_places(self.sample_places(count))

    def sample_evenly(self, count: int) -> Steps:
        """The same, also where a subclass prefers some steps."""
        return self._read_places(Replay.sample_places(self, count))

    def sample_hindsight(self, count: int, *, within: int | None = None) -> tuple[Steps, Steps]:
        """``[count]`` steps, and for each a step of its episode that is no earlier, ``within`` so many steps.

        Where the second led is a goal that the first was on its way to, whatever the agent meant to do.
        """
        places = self.sample_places(count)
        _, last = self._episode_around(places)
        later = places + random_below((last - places + 1).clamp(max=within or self._limits[1]), (count,))
        return self._read_places(places), self._read_places(later)

    def windows_up_to(self, places: Tensor, length: int) -> tuple[Steps, Steps]:
        """``[places, length]`` consecutive steps of one episode each, and ``[places]`` those episodes' first.

        A window that would begin before its episode repeats the first step.
        """
        first, _ = self._episode_around(places)
        window = places.unsqueeze(1) + torch.arange(1 - length, 1, device=places.device)
        return self._read_places(torch.maximum(window, first.unsqueeze(1))), self._read_places(first)

    def sample_task_steps(self, tasks: Tensor, count: int, *, latest_trials: int | None = None) -> Steps:
        """``[tasks, count]`` steps, uniformly from each task's trials or from its ``latest_trials``."""
        first, end = self._first_of_task[tasks], self._first_of_task[tasks + 1]
        if latest_trials is not None:
            first = torch.maximum(first, end - latest_trials)
        low, high = self._steps_before[first].unsqueeze(1), self._steps_before[end].unsqueeze(1)
        return self._read_places(low + random_below(high - low, (len(tasks), count)))

    def sample_trials(self, count: int) -> Steps:
        """``[count, trial_steps]`` whole trials, padded."""
        return self._read_trials(self._draw_trials(count))

    def sample_windows(self, count: int, length: int) -> Steps:
        """``[count, length]`` consecutive steps, each within one trial, and padded if that is shorter."""
        places = self.sample_places(count).unsqueeze(1)
        trials = self._trial_of(places)
        return self._read_runs(trials, self._window_around(trials, places, length), length)

    def _window_around(self, trials: Tensor, places: Tensor, length: int) -> Tensor:
        """Where a random window that holds each of ``places`` begins."""
        # A window that would stick out is pushed back in, so a trial's ends are not rarer than its middle.
        starts = torch.minimum(
            places - torch.randint_like(places, length), self._steps_before[trials + 1] - length
        )
        return torch.maximum(starts, self._steps_before[trials])

    def sample_task_trials(self, tasks: Tensor, *, latest_trials: int | None = None) -> Steps:
        """``[tasks, trial_steps]``: one whole trial of each task, padded."""
        end = self._first_of_task[tasks + 1]
        held = end - self._first_of_task[tasks]
        choices = held if latest_trials is None else held.clamp(max=latest_trials)
        return self._read_trials(end - 1 - random_below(choices, (len(tasks),)))

    def sample_task_episodes(self, tasks: Tensor) -> Steps:
        """``[tasks, episode_steps]``: one whole episode of each task, padded. Long ones come more often."""
        low, high = (self._steps_before[self._first_of_task[each]] for each in (tasks, tasks + 1))
        return self.episodes_around(low + random_below(high - low, (len(tasks),)))

    def _trial_of(self, places: Tensor) -> Tensor:
        """A place is a step's number in the order of the index."""
        return torch.searchsorted(self._steps_before, places, right=True) - 1

    def _episode_around(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the last place of the episodes that hold ``places``."""
        positions = (places + self._row_offset[self._trial_of(places)]) % self.capacity
        before, after = self._rows[:, -2:][positions].long().unbind(-1)
        return places - before, places + after

    def _read_places(self, places: Tensor, valid: Tensor | None = None) -> Steps:
        valid = torch.ones_like(places, dtype=torch.float32) if valid is None else valid
        return self._read(places + self._row_offset[self._trial_of(places)], valid)

    def episodes_around(self, around: Tensor) -> Steps:
        """``[places, episode_steps]``: the whole episodes that hold the places ``around``, padded."""
        first, last = self._episode_around(around.unsqueeze(1))
        places = first + torch.arange(self.episode_steps, device=around.device)
        return self._read_places(torch.minimum(places, last), (places <= last).float())

    def _read_trials(self, trials: Tensor) -> Steps:
        trials = trials.unsqueeze(1)
        return self._read_runs(trials, self._steps_before[trials], self.trial_steps)

    def _read_runs(self, trials: Tensor, starts: Tensor, length: int) -> Steps:
        places = starts + torch.arange(length, device=trials.device)
        last = self._steps_before[trials + 1] - 1
        # Padding repeats the last step, so that it is finite and belongs to the same task.
        return self._read(torch.minimum(places, last) + self._row_offset[trials], (places <= last).float())

    def _columns(self, positions: Tensor) -> dict[str, Tensor]:
        """All but the pixels."""
        rows = embedding(positions % self.capacity, self._rows)
        *vectors, scalars, _ = rows.split([*self._vectors.values(), len(self._scalars), 2], -1)
        names = [*self._vectors, *self._scalars]
        return dict(zip(names, [*vectors, *scalars.unbind(-1)], strict=True))

    def _read(self, positions: Tensor, valid: Tensor) -> Steps:
        columns = self._columns(positions)
        if self._pixels.shape[-1]:
            images = embedding(positions % self.capacity, self._pixels.flatten(1)).chunk(2, -1)
            for name, pixels in zip(_OBSERVATIONS, images, strict=True):
                columns[name] = (
                    torch.cat([columns[name], pixels.float()], -1) if self._vectors[name] else pixels.float()
                )
        return Steps(**columns, valid=valid)

    def state_dict(self) -> dict[str, Any]:
        # torch would save a slice's whole ring, and a copy would double the memory. NumPy avoids both.
        rows, pixels = (
            torch.from_numpy(ring[: self._written].numpy(force=True)) for ring in (self._rows, self._pixels)
        )
        return {
            "rows": rows,
            "pixels": pixels,
            "written": self._written,
            "trials": torch.from_numpy(self._trials),
            "widths": (self.trial_steps, self.episode_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows, written = state["rows"], state["written"]
        if len(rows) != min(written, self.capacity):
            raise ConfigError(
                f"replay_capacity differs from the checkpoint's, which holds {len(rows)} steps."
            )
        self._make_room(written)
        self._rows[: len(rows)], self._pixels[: len(rows)] = rows, state["pixels"]
        self._written, self._trials = written, state["trials"].cpu().numpy()
        self.trial_steps, self.episode_steps = state["widths"]
        self._rebuild_index()


def _require_memory(size: int, device: torch.device, sharers: int) -> None:
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        size, free = size * sharers, psutil.virtual_memory().available
    if size > free:
        raise ConfigError(
            f"Replay would need {size / 2**30:,.1f} GiB on {device}, where {free / 2**30:,.1f} GiB is free. "
            "Lower replay_capacity."
        )
