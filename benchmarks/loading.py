"""Time the opening of a dataset, and measure its memory, at BOReL's size and at ten times that.

    python benchmarks/loading.py

The usual size is that of its semi-circle data: 80 tasks of 78,000 steps, in float64. It needs 5 GB of disk.
"""

import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from lightmeta import OfflineDataModule


def write(root: Path, tasks: int, steps: int) -> int:
    """The dataset's size in bytes."""
    rng = np.random.default_rng(0)
    observations = np.column_stack([rng.random((steps, 2)), np.arange(steps) % 60 == 59])
    arrays = {"obs": observations, "next_obs": observations, "actions": rng.random((steps, 2))}
    arrays |= {"rewards": rng.random((steps, 1)), "terminals": np.zeros((steps, 1), np.uint8)}
    for task in range(tasks):
        (folder := root / f"goal_{task}").mkdir()
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
    # Or the disk would still be busy while the clock runs.
    os.sync()
    return tasks * sum(array.nbytes for array in arrays.values())


def measure(tasks: int, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        size, process, done = write(Path(folder), tasks, steps), psutil.Process(), threading.Event()
        readings = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.01):
                readings.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        data = OfflineDataModule(folder)
        seconds = time.perf_counter() - start
        data.sample_trials(128, np.random.default_rng(0))
        done.set()
    grown = (max(readings) - readings[0]) / 1e6
    print(f"{tasks} tasks × {steps:,} steps, {size / 1e6:,.0f} MB: {seconds:.1f} s, {grown:.0f} MB of memory")


if __name__ == "__main__":
    for sizes in [(80, 78_000), (800, 78_000), (80, 780_000)]:
        measure(*sizes)
