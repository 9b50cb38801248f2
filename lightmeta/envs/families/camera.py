"""A square of the plane, seen from above."""

import torch
from torch import Tensor

from lightmeta.errors import ConfigError


class Camera:
    """Images of ``size`` × ``size`` pixels that span [-view, view]², with y upwards.

    Args:
        blur: A spot's standard deviation.
    """

    def __init__(self, size: int, view: float, blur: float) -> None:
        if size < 16:
            raise ConfigError(f"image_size must be 16 or more, but is {size}.")
        self.size, self.view, self.blur = size, view, blur

    def centres(self, device: torch.device) -> Tensor:
        """The x of each column of pixels."""
        return self.view * ((2 * torch.arange(self.size, device=device) + 1) / self.size - 1)

    def spot(self, position: Tensor) -> Tensor:
        """One channel ``[..., size, size]``, from 0 to 255, with a spot at ``position [..., 2]``."""
        offsets = self.centres(position.device) - position.unsqueeze(-1)
        across, down = (-0.5 * (offsets / self.blur).square()).exp().unbind(-2)
        return (255 * down.flip(-1).unsqueeze(-1) * across.unsqueeze(-2)).round()

    def red_spot(self, pixels: Tensor) -> Tensor:
        """The centre ``[..., 2]`` of all that is red in flat RGB ``pixels``."""
        red = pixels.unflatten(-1, (self.size, self.size, 3))[..., 0]
        profiles = torch.stack([red.sum(-2), red.sum(-1).flip(-1)], -2)
        return profiles @ self.centres(red.device) / profiles.sum(-1).clamp(min=1)
