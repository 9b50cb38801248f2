"""The global random streams of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def draw_seed() -> int:
    """A seed from torch's global stream, so that saving that stream saves everything seeded from it."""
    return int(torch.randint(2**31, ()))


def seed_streams(seed: int, device: torch.device) -> None:
    """Seed the streams that ``get_streams`` saves. ``torch.manual_seed`` would also reach every other GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def get_streams(device: torch.device) -> dict[str, Any]:
    """The state of each stream, as data that loads with ``weights_only=True``."""
    name, keys, *rest = np.random.get_state()
    streams = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
    }
    if device.type == "cuda":
        streams["cuda"] = torch.cuda.get_rng_state(device)
    return streams


def set_streams(streams: dict[str, Any], device: torch.device) -> None:
    random.setstate(streams["python"])
    np.random.set_state(streams["numpy"])
    torch.set_rng_state(streams["torch"].cpu())
    if device.type == "cuda" and "cuda" in streams:
        torch.cuda.set_rng_state(streams["cuda"].cpu(), device)


@contextmanager
def separate_streams(seed: int, device: torch.device) -> Iterator[None]:
    """Run on streams seeded with ``seed``, and leave the surrounding ones untouched."""
    streams = get_streams(device)
    seed_streams(seed, device)
    try:
        yield
    finally:
        set_streams(streams, device)
