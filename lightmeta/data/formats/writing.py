"""Writing a dataset in BOReL's layout."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from tensordict import TensorDict

import lightmeta
from lightmeta.data.formats.logs import DATASET_FORMAT, DESCRIPTION, MASKS, REPLAYED, read_description
from lightmeta.envs.tasks import Task, task_numbers
from lightmeta.errors import ConfigError
from lightmeta.settings.comparing import Settings, differences
from lightmeta.spec import Spec
from lightmeta.storage.files import replacing

MOST_NUMBERS_IN_NAME = 8


@contextmanager
def collecting(root: Path, settings: Settings, spec: Spec) -> Iterator[None]:
    """Claim ``root``, unless it holds anything but this same collection, and mark it finished at the end."""
    if not read_description(root) and any(root.glob("[!.]*")):
        raise ConfigError(f"--out {root} already holds other files. Name a new folder.")
    try:
        lock = FileLock(root / ".collect.lock").acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"Another process is collecting in {root}.") from None
    with lock:
        description: Any = {"lightmeta_format": DATASET_FORMAT, "version": lightmeta.__version__}
        description |= {"finished": False, "spec": spec.to_dict(), "settings": settings}
        description |= read_description(root)
        if changed := differences(description["settings"], settings):
            raise ConfigError(f"--out {root} was collected with other settings: {changed[0]}. Name another.")
        write_json(root / DESCRIPTION, description)
        yield
        write_json(root / DESCRIPTION, description | {"finished": True})


def folder_names(tasks: Sequence[Task], seed: int) -> list[str]:
    """``seed_<seed>_goal_<g1>_<g2>…``. A name that would repeat takes the next seed's number."""
    names, seen = [], Counter[str]()
    for task in tasks:
        numbers = task_numbers(task)[:MOST_NUMBERS_IN_NAME]
        goal = "".join(f"_{round(number, 3) + 0.0:g}" for number in numbers)
        names.append(f"seed_{seed + seen[goal]}" + (f"_goal{goal}" if goal else ""))
        seen[goal] += 1
    return names


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        json.dump(content, file, indent=2, default=lambda value: np.asarray(value).tolist())
        file.write("\n")


def write_task(folder: Path, task: Task, trials: TensorDict, replayed: TensorDict | None) -> None:
    """Write ``trials [trials, time]``. The folder gets its name only once it is whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        write_json(partial / "task.json", task)
        _write_arrays(partial, trials)
        if replayed is not None:
            _write_arrays(partial / REPLAYED, replayed)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_arrays(folder: Path, trials: TensorDict) -> None:
    def steps(name: str) -> np.ndarray:
        return trials[name][trials["valid"]].numpy()

    ends = steps("terminated") | steps("truncated")
    arrays = {
        "obs": np.column_stack([steps("observation"), np.zeros_like(ends)]),
        "next_obs": np.column_stack([steps("next_observation"), ends]),
        "actions": steps("action"),
        "rewards": steps("reward")[:, None],
        # In this layout "terminals" means "at the goal", so real terminations have a file of their own.
        "terminals": (steps("success") > 0).astype(np.uint8)[:, None],
        "terminations": steps("terminated").astype(np.uint8)[:, None],
    } | {name: steps(name).astype(np.uint8) for name in MASKS if name in trials}
    for name, array in arrays.items():
        with replacing(folder / f"{name}.npy", binary=True) as file:
            np.save(file, array)
