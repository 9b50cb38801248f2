"""Runs that were made from Python, as Lightning's CSV and TensorBoard loggers leave them."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightmeta.errors import ConfigError
from lightmeta.report.runs import Run, reading
from lightmeta.settings.comparing import SURROUNDING_KEYS, flatten
from lightmeta.storage.tables import read_rows

SETTINGS, EVENTS = "hparams.yaml", "events.out.tfevents.*"
# For each name, the env steps and the value of each of its entries.
Series = dict[str, list[tuple[float, float]]]


class _Loader(yaml.SafeLoader):
    """Reads Python's tuples as lists, and builds no other object."""


_Loader.add_multi_constructor(
    "tag:yaml.org,2002:python/",
    lambda loader, name, node: loader.construct_sequence(node) if name == "tuple" else name,
)


def is_logged_run(folder: Path) -> bool:
    """Whether a logger wrote it for one of our methods, and not beside a run's or a test's own files."""
    if not (folder / SETTINGS).is_file():
        return False
    if any((above / ".settings.yaml").exists() for above in folder.absolute().parents[:3]):
        return False
    logs = [*folder.glob(EVENTS), *folder.glob("metrics.csv")]
    return any(b"env_steps" in log.read_bytes() for log in logs)


def read_logged_run(folder: Path) -> Run:
    with reading(folder / SETTINGS) as path:
        given = yaml.load(path.read_bytes(), _Loader) or {}
        data, method = given.pop("data", {}), given.pop("method", None)
    with reading(folder):
        series = (
            _from_csv(folder / "metrics.csv") if (folder / "metrics.csv").exists() else _from_events(folder)
        )
    last = {name: values[-1][1] for name, values in series.items()}
    measure = "loss" if "val/loss" in last and "val/return" not in last else "return"
    result: dict[str, Any] | None = None
    if f"test/{measure}" in last:
        episodes = sorted(
            (int(name[20:]), last[name]) for name in last if re.fullmatch(r"test/return_episode_\d+", name)
        )
        whole = [last["test/return"]] if measure == "return" else []
        result = {"env_steps": last.get("env_steps", 0), "seconds": last.get("seconds", 0)}
        result |= {
            "returns_by_episode": [value for _, value in episodes] or whole,
            "success_rate": last.get("test/success_rate"),
        }
    settings = flatten({"model": {"class_path": method, **given}, "data": data}, without=SURROUNDING_KEYS)
    curve = np.array(series.get(f"val/{measure}", []), dtype=float).reshape(-1, 2)
    # Its budget is not among its settings, and seeds overshoot theirs by a little.
    settings["env_steps"] = int(float(f"{last.get('env_steps', 0):.1g}"))
    return Run(
        folder, None, settings, measure, curve, result, np.array([last[f"test/{measure}"]] if result else [])
    )


def _from_csv(path: Path) -> Series:
    series: Series = {}
    for row in read_rows(path):
        for name in filter(row.get, row):
            series.setdefault(name, []).append((float(row["step"]), float(row[name])))
    return series


def _from_events(folder: Path) -> Series:
    if importlib.util.find_spec("tensorboard") is None:
        raise ConfigError(f"{folder} holds TensorBoard's files. To read them: pip install tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        name: [(each.step, each.value) for each in events.Scalars(name)] for name in events.Tags()["scalars"]
    }
