"""From each released checkpoint format to the next."""

import math
from collections.abc import Callable
from typing import Any

Checkpoint = dict[str, Any]


def _from_format_1(checkpoint: Checkpoint, entry: dict[str, Any]) -> None:
    """Its fields already say how its agent reads each array, as a MultiDiscrete's numbers or as pixels."""
    spec, weights = entry["spec"], checkpoint["state_dict"]
    has_images = any(field["kind"] == "image" for field in spec["observation_fields"])
    spec["flat_pixels"] = has_images and not any("perception.encoders." in name for name in weights)

    # Its stores were as wide as the time limit.
    episode_steps = spec["episode_steps"]
    trial_steps = episode_steps * spec["episodes_per_trial"]
    for rank in entry.get("ranks", []):
        stores = rank["stores"]
        for store in stores.values():
            if {"rows", "pixels", "trials"} <= store.keys():
                store["widths"] = (trial_steps, episode_steps)
        if "rollout" in stores:
            stores["trials_per_batch"] = {"count": _trials_per_batch(entry, trial_steps)}


def _trials_per_batch(entry: dict[str, Any], trial_steps: int) -> int:
    return math.ceil(entry["model"]["init_args"].get("batch_size", 1024) / trial_steps)


MIGRATIONS: dict[int, Callable[[Checkpoint, dict[str, Any]], None]] = {1: _from_format_1}


def migrate(checkpoint: Checkpoint, entry: dict[str, Any]) -> None:
    """Bring a checkpoint, whose own ``entry`` this is, to today's format in place."""
    while entry["format"] in MIGRATIONS:
        MIGRATIONS[entry["format"]](checkpoint, entry)
        entry["format"] += 1
