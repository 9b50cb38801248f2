"""OCEAN's second latent, which follows what changes within an episode (Ren et al., 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightmeta.functional.sequences import gather_steps
from lightmeta.nn.inference.context import CausalEncoder
from lightmeta.nn.inference.ordered_context import RecurrentEncoder, context_encoder
from lightmeta.nn.inference.task_latents import LatentBlock, Posterior, TaskLatent
from lightmeta.nn.layers import MLP
from lightmeta.nn.memory.base import Memory, State
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spec import Spec

# How far ahead z_t predicts. The very next reward is too like the last to need the task.
PREDICTED_STEPS = 12


class StepLatent(Part):
    """z_t, inferred from the current episode's transitions before t. At t = 0 it comes from the prior.

    Args:
        encoder: By default a ``RecurrentEncoder``.
        latent: The blocks of z_t; by default one ``GaussianBlock``.
        latent_size: The size of each block that has none of its own.
        refresh_steps: z_t changes only at every this many steps.
        kl_weight: The weight of its KL to the prior.
        reward_prediction_weight: Above 0, a network predicts the coming rewards from z_t, and trains its
            encoder too. The critic alone teaches it very slowly.
    """

    def __init__(
        self,
        *,
        encoder: CausalEncoder | Memory | None = None,
        latent: Sequence[LatentBlock] | None = None,
        latent_size: int = 4,
        refresh_steps: int = 1,
        kl_weight: float = 1e-4,
        reward_prediction_weight: float = 0.0,
    ) -> None:
        super().__init__()
        checks.positive(latent_size=latent_size, refresh_steps=refresh_steps)
        checks.non_negative(kl_weight=kl_weight, reward_prediction_weight=reward_prediction_weight)
        self.latent = TaskLatent.of(latent, latent_size)
        self.encoder = context_encoder(encoder or self._chosen("encoder", RecurrentEncoder()), CausalEncoder)
        self.refresh_steps, self.kl_weight = refresh_steps, kl_weight
        self.reward_prediction_weight = reward_prediction_weight

    def build(self, spec: Spec, transition_size: int) -> None:
        self.encoder = self.encoder.built(spec, transition_size, self.latent)
        if self.reward_prediction_weight:
            self.reward_predictor = MLP(transition_size - 1 + self.latent.size, (64, 64), 1)

    def forward(self, episodes: Tensor, valid: Tensor, time: Tensor) -> Posterior:
        """The posteriors in force at ``time [tasks, n]`` of ``episodes [tasks, steps, transition_size]``."""
        refreshed = time - time % self.refresh_steps
        return self.encoder.prefixes(episodes, valid).map(lambda each: gather_steps(each, refreshed))

    def sample(
        self, episodes: Tensor, valid: Tensor, time: Tensor, reward: Tensor
    ) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        """z_t and z_{t+1} at ``time [tasks, n]``, with one noise for each episode; and its own losses.

        ``reward [tasks, steps, 1]`` is what to predict, since ``episodes`` may hide it.
        """
        posterior = self(episodes, valid, torch.cat([time, time + 1], 1))
        z = posterior.sample(posterior.new_noise()[:, :1].expand(-1, 2 * time.shape[1], -1)).chunk(2, 1)
        losses = {"step_kl_loss": self.kl_weight * posterior.kl().mean()}
        if self.reward_prediction_weight:
            left = (valid.sum(1, keepdim=True) - time).clamp(max=PREDICTED_STEPS)
            later = time + (torch.rand_like(left) * left).long()
            inputs = torch.cat([gather_steps(episodes[..., :-1], later), z[0]], -1)
            error = self.reward_predictor(inputs) - gather_steps(reward, later)
            losses["step_reward_loss"] = self.reward_prediction_weight * error.square().mean()
        return z, losses

    def start(self, noise: Tensor) -> State:
        """The memory at an episode's start. Every z_t of the episode is sampled with this ``noise``."""
        memory = self.encoder.empty_memory(noise.shape[0], noise.device)
        clock = noise.new_zeros(noise.shape[0], 1)
        return {**memory, "noise": noise, "clock": clock, "latent": self.encoder.recall(memory).sample(noise)}

    def remember(self, memory: State, transition: Tensor) -> State:
        """The memory after ``transition [batch, transition_size]``. Its entry ``latent`` is z_t."""
        following = memory | self.encoder.remember(memory, transition) | {"clock": memory["clock"] + 1}
        fresh = self.encoder.recall(following).sample(memory["noise"])
        return following | {
            "latent": fresh.where(following["clock"] % self.refresh_steps == 0, memory["latent"])
        }
