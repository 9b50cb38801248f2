"""How much of a family's plane a replay holds."""

import torch
from torch import Tensor

from lightmeta.envs.family import TaskFamily
from lightmeta.replay import Replay
from lightmeta.training.randomness import separate_streams

CELLS, SAMPLES, SAMPLES_AT_ONCE = 16, 16_384, 1024


def visits(replay: Replay, family: TaskFamily, device: torch.device) -> Tensor | None:
    """The share ``[y, x]`` of replay's steps in each cell of the family's plane, if it has one."""
    if (scene := family.scene(family.example_task())) is None or not len(replay):
        return None
    with separate_streams(0, device):
        draws = (replay.sample_steps(SAMPLES_AT_ONCE) for _ in range(SAMPLES // SAMPLES_AT_ONCE))
        places = torch.cat([family.position(steps.next_observation) for steps in draws]).cpu()
    low, high = torch.tensor(scene.bounds).view(2, 2).T
    x, y = (CELLS * (places - low) / (high - low)).long().clamp(0, CELLS - 1).T
    return torch.bincount(CELLS * y + x, minlength=CELLS**2).view(CELLS, CELLS) / len(places)


def coverage(shares: Tensor) -> float:
    """The share of the cells that, visited evenly, would have the entropy of ``shares``."""
    return torch.special.entr(shares).sum().exp().item() / shares.numel()
