"""From each released checkpoint format to the next."""

import math
import re
from collections.abc import Callable, Container
from typing import Any

import torch

Checkpoint = dict[str, Any]


def _from_format_1(checkpoint: Checkpoint, entry: dict[str, Any]) -> None:
    """Its fields already say how its agent reads each array, as a MultiDiscrete's numbers or as pixels."""
    spec, weights = entry["spec"], checkpoint["state_dict"]
    images = [field for field in spec["observation_fields"] if field["kind"] == "image"]
    pixels = sum(math.prod(field["shape"]) for field in images)
    spec["flat_pixels"] = bool(pixels) and not any("perception.encoders." in name for name in weights)
    _add_statistics(weights, pixels)
    _add_widths(entry)
    if "ranks" in entry and entry["data"] and entry["data"]["init_args"].get("vary"):
        # Its run goes on with the tasks that it had. Lightning keeps a DataModule's state under its name.
        checkpoint.setdefault(entry["data"]["class_path"].rpartition(".")[2], {"covers_ranges": False})


def _add_statistics(weights: dict[str, Any], pixels: int) -> None:
    """Those under which it rescales no frame and takes nothing off a reward, now or later."""
    if pixels:
        weights["normalizer.brightest"] = torch.full((pixels,), 255.0)
    if (like := weights.get("vae.log_variance")) is not None:
        weights["vae.centre"], weights["vae.unit"] = torch.zeros_like(like), torch.ones_like(like)
        weights["vae.calibrated"] = torch.tensor(True)
    counts = [name for name in weights if name.endswith("normalizer.returns.count")]
    for prefix in (name.removesuffix("count") for name in counts):
        weights[f"{prefix}offset"] = torch.zeros(())
        for part, count in {"rewards": 0.0, "lengths": 1.0}.items():
            blank = {"count": count, "mean": [0.0], "variance": [1.0], "shift": [0.0], "scale": [1.0]}
            for name, value in blank.items():
                dtype = torch.float32 if name in ("shift", "scale") else torch.float64
                weights[f"{prefix}{part}.{name}"] = torch.tensor(value, dtype=dtype)


def _add_widths(entry: dict[str, Any]) -> None:
    """Its stores were as wide as the time limit."""
    episode_steps = entry["spec"]["episode_steps"]
    trial_steps = episode_steps * entry["spec"]["episodes_per_trial"]
    for stores in (rank["stores"] for rank in entry.get("ranks", [])):
        for store in stores.values():
            if {"rows", "pixels", "trials"} <= store.keys():
                store["widths"] = (trial_steps, episode_steps)
        if "rollout" in stores:
            batch_size = entry["model"]["init_args"].get("batch_size", 1024)
            stores["trials_per_batch"] = {"count": math.ceil(batch_size / trial_steps)}


def rename_weights(weights: dict[str, Any], wanted: Container[str]) -> None:
    """The rest of format 1's migration. Only the built model's names tell our weights from a user's."""
    for name in [name for name in weights if name not in wanted]:
        renamed = name.replace(".gru.", ".memory.gru.").replace(".attention.", ".memory.")
        if renamed in wanted:
            weights[renamed] = weights.pop(name)
        # DQN had a temperature that it never read, and a second learner had a copy of the normaliser.
        elif re.match(r"log_temperature$|.+\.normalizer\.", name):
            del weights[name]


MIGRATIONS: dict[int, Callable[[Checkpoint, dict[str, Any]], None]] = {1: _from_format_1}


def migrate(checkpoint: Checkpoint, entry: dict[str, Any]) -> None:
    """Bring a checkpoint, whose own ``entry`` this is, to today's format in place."""
    while entry["format"] in MIGRATIONS:
        MIGRATIONS[entry["format"]](checkpoint, entry)
        entry["format"] += 1
