"""Augmentation."""

import torch
from torch import Tensor


def random_shift(images: Tensor, limit: int) -> Tensor:
    """Move each of ``images [n, height, width, channels]`` by up to ``limit`` pixels, repeating its edges."""
    count, height, width, _ = images.shape
    offsets = torch.randint(-limit, limit + 1, (2, count, 1), device=images.device)
    rows = (torch.arange(height, device=images.device) + offsets[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + offsets[1]).clamp(0, width - 1)
    images = images.gather(1, rows[:, :, None, None].expand_as(images))
    return images.gather(2, columns[:, None, :, None].expand_as(images))
