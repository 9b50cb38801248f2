"""What the next readings will be, given the next actions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightmeta.nn.layers import MLP
from lightmeta.spec import Spec, Steps

STEPS = 8


class Forecast(nn.Module):
    """Predicts s_{t+1} to s_{t+8} from x_t and a_t to a_{t+7}.

    To do that, a memory must filter out noise and infer velocities. Only measurements count: columns that
    have shown a fraction. Whole numbers are mostly cards and codes, whose next values are drawn at random.
    """

    is_measured: Tensor

    def __init__(self, feature_size: int, spec: Spec, width: int) -> None:
        super().__init__()
        self.network = MLP(feature_size + STEPS * spec.action_size, [width], STEPS * spec.vector_size)
        self.register_buffer("is_measured", torch.zeros(spec.vector_size))

    def notice(self, trials: Steps, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        """Look for fractions in the raw ``trials [trials, time]``."""
        fractions = (trials.observation[..., : len(self.is_measured)].frac() != 0).sum((0, 1))
        self.is_measured.masked_fill_(sum_over_devices(fractions) > 0, 1)

    def loss(self, features: Tensor, trials: Steps, arrivals: Tensor, steps: Tensor) -> Tensor:
        """The mean squared error, for ``features [n, size]`` at ``steps [n]`` of the flat trials.

        Args:
            arrivals: Each step's s′ as a network reads it, ``[trials, time, size]``.
        """
        length = trials.valid.shape[1]
        ahead = (steps % length).unsqueeze(1) + torch.arange(STEPS, device=steps.device)
        at = (steps // length).unsqueeze(1), ahead.clamp(max=length - 1)
        # A reset is no effect of the actions.
        resets = trials.episode_start[at].cumsum(1)
        counts = (trials.valid[at] * (ahead < length) * (resets == resets[:, :1])).unsqueeze(-1)
        actions = (trials.action[at].clamp(-1, 1) * counts).flatten(1)
        predicted = self.network(torch.cat([features, actions], -1)).unflatten(1, (STEPS, -1))
        errors = (predicted - arrivals[at][..., : len(self.is_measured)].detach()).square() * counts
        return (errors.mean((0, 1)) * self.is_measured).sum() / self.is_measured.sum().clamp(min=1)
