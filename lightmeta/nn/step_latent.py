"""OCEAN's second latent, which follows what changes within an episode (Ren et al., 2020)."""

from collections.abc import Sequence

from torch import Tensor

from lightmeta import checks
from lightmeta.functional import gather_steps
from lightmeta.nn.context import CausalEncoder, Memory
from lightmeta.nn.ordered_context import RecurrentEncoder
from lightmeta.nn.part import Part
from lightmeta.nn.task_latents import LatentBlock, Posterior, TaskLatent
from lightmeta.spec import Spec


class StepLatent(Part):
    """z_t, inferred from the current episode's transitions before t. At t = 0 it comes from the prior.

    Args:
        encoder: By default a ``RecurrentEncoder``.
        latent: The blocks of z_t; by default one ``GaussianBlock``.
        latent_size: The size of each block that has none of its own.
        refresh_steps: z_t changes only at every this many steps.
        kl_weight: The weight of its KL to the prior.
    """

    def __init__(
        self,
        *,
        encoder: CausalEncoder | None = None,
        latent: Sequence[LatentBlock] | None = None,
        latent_size: int = 4,
        refresh_steps: int = 1,
        kl_weight: float = 1e-4,
    ) -> None:
        super().__init__()
        checks.instance_of(CausalEncoder, encoder=encoder)
        checks.positive(latent_size=latent_size, refresh_steps=refresh_steps)
        checks.non_negative(kl_weight=kl_weight)
        self.latent = TaskLatent.of(latent, latent_size)
        self.encoder = encoder or RecurrentEncoder()
        self.refresh_steps, self.kl_weight = refresh_steps, kl_weight

    def build(self, spec: Spec, transition_size: int) -> None:
        self.encoder = self.encoder.built(spec, transition_size, self.latent)

    def forward(self, episodes: Tensor, valid: Tensor, time: Tensor) -> Posterior:
        """The posteriors in force at ``time [tasks, n]`` of ``episodes [tasks, steps, transition_size]``."""
        refreshed = time - time % self.refresh_steps
        return self.encoder.prefixes(episodes, valid).map(lambda each: gather_steps(each, refreshed))

    def start(self, noise: Tensor) -> Memory:
        """The memory at an episode's start. Every z_t of the episode is sampled with this ``noise``."""
        memory = self.encoder.empty_memory(noise.shape[0], noise.device)
        clock = noise.new_zeros(noise.shape[0], 1)
        return {**memory, "noise": noise, "clock": clock, "latent": self.encoder.recall(memory).sample(noise)}

    def remember(self, memory: Memory, transition: Tensor) -> Memory:
        """The memory after ``transition [batch, transition_size]``. Its entry ``latent`` is z_t."""
        following = memory | self.encoder.remember(memory, transition) | {"clock": memory["clock"] + 1}
        fresh = self.encoder.recall(following).sample(memory["noise"])
        return following | {
            "latent": fresh.where(following["clock"] % self.refresh_steps == 0, memory["latent"])
        }
