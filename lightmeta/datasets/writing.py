"""Writing one task's trials in BOReL's layout."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightmeta.datasets.logs import REPLAYED
from lightmeta.envs.family import Task, task_numbers
from lightmeta.files import replacing

MOST_NUMBERS_IN_NAME = 8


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


def write_task(
    folder: Path, task: Task, trials: Mapping[str, Tensor], replayed: Mapping[str, Tensor] | None
) -> None:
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


def _write_arrays(folder: Path, trials: Mapping[str, Tensor]) -> None:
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
    }
    for name, array in arrays.items():
        with replacing(folder / f"{name}.npy", binary=True) as file:
            np.save(file, array)
