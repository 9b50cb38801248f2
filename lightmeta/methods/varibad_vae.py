"""VariBAD's VAE, trained without a policy."""

from typing import Any

from lightmeta import checks
from lightmeta.functional import Gaussian
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import WatchingMethod
from lightmeta.nn import BeliefVAE, ImageEncoder
from lightmeta.spec import Spec, Steps


class VariBADVAE(WatchingMethod):
    """Learns beliefs over the task from trials of random actions, by maximising the ELBO.

    Args:
        vae: By default a ``BeliefVAE``.
        image_encoder: For each image in the observation; by default a ``ConvEncoder``.
        batch_size: The trials in one update, summed over the devices.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        vae: BeliefVAE | None = None,
        image_encoder: ImageEncoder | None = None,
        batch_size: int = 32,
        updates_per_step: float = 0.005,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, updates_per_step=updates_per_step, **kwargs)
        checks.instance_of(BeliefVAE, vae=vae)
        checks.positive(batch_size=batch_size)
        self.vae, self.batch_size = (vae or BeliefVAE()).seeing(image_encoder).built(spec), batch_size

    def forward(self, trials: Steps) -> Gaussian:
        """The beliefs q_0 to q_T along raw ``trials [trials, time]``, ``[trials, time + 1, latent_size]``."""
        return self.vae(trials, self.normalizer)

    def update(self) -> Metrics:
        trials = self.replay.sample_trials(self.per_device(self.batch_size))
        losses = self.vae.losses(trials, self.normalizer)
        self.minimize(losses)
        return losses

    def held_out_losses(self, trials: Steps) -> Metrics:
        return self.vae.losses(trials, self.normalizer)
