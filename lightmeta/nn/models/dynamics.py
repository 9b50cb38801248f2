"""A one-step model of an env."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from lightmeta.nn.inputs.normalizer import Normalizer
from lightmeta.nn.layers import MLP
from lightmeta.spec import Spec, Steps


class Dynamics(nn.Module):
    """Predicts Δ(s, a) = s′ - s, the reward, and whether the episode terminates."""

    def __init__(self, spec: Spec, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = [spec.observation_size, 1, 1]
        inputs = spec.observation_size + spec.action_size
        self.network = MLP(inputs, hidden_sizes, sum(self.sizes), activation=nn.SiLU)

    def _outputs(self, observation: Tensor, action: Tensor, normalizer: Normalizer) -> list[Tensor]:
        inputs = torch.cat([normalizer.observation(observation), action], -1)
        return self.network(inputs).split(self.sizes, -1)

    def forward(self, observation: Tensor, action: Tensor, normalizer: Normalizer) -> tuple[Tensor, ...]:
        """The raw next observation ``[..., size]``, the reward ``[...]`` and the chance of going on."""
        change, reward, ending = self._outputs(observation, action, normalizer)
        goes_on = (-ending[..., 0]).sigmoid()
        return observation + normalizer.raw_change(change), normalizer.raw_reward(reward), goes_on

    def losses(self, steps: Steps, normalizer: Normalizer) -> dict[str, Tensor]:
        seen = normalizer.with_reward(normalizer.step_features(steps), steps)
        change, reward, ending = self._outputs(steps.observation, seen.action, normalizer)
        return {
            "dynamics_loss": mse_loss(change, seen.change),
            "reward_loss": mse_loss(reward, seen.reward),
            "termination_loss": binary_cross_entropy_with_logits(ending[..., 0], steps.terminated),
        }
