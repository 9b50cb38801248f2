"""A variational autoencoder of observations (Kingma and Welling, 2014)."""

from typing import Any

import torch
from torch import Tensor

from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.functional.likelihood import Estimator
from lightmeta.functional.sequences import spread_over
from lightmeta.methods.base import Metrics
from lightmeta.methods.off_policy import WatchingMethod
from lightmeta.nn import FrameVAE
from lightmeta.nn.models.frame_vae import frame_windows
from lightmeta.settings import checks
from lightmeta.spec import Spec, Steps

HELD_OUT_WINDOWS = 8


class VAE(WatchingMethod):
    """Learns the density of one part of the observation, from random actions or from logs.

    Its functions take raw frames in the env's own shape, with one leading axis. A ``ContextVAE`` also needs
    each frame's episode's ``first_frames``; by default a frame is its own first.

    Args:
        vae: By default a ``FrameVAE``.
        key: Which part of a Dict observation it models; by default a goal env's ``achieved_goal``.
        batch_size: The frames or windows in one update, summed over the devices.
        updates_per_step: Updates for each environment step, however many envs run in parallel.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        vae: FrameVAE | None = None,
        key: str | None = None,
        batch_size: int = 64,
        updates_per_step: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, updates_per_step=updates_per_step, normalize_observations=False, **kwargs)
        checks.instance_of(FrameVAE, vae=vae)
        checks.positive(batch_size=batch_size)
        names = [field.name for field in spec.observation_fields]
        key = key or ("achieved_goal" if spec.has_goals else names[0] if len(names) == 1 else None)
        if key not in names:
            parts = f"one of {', '.join(map(str, names))}"
            parts = "left out, as it is no Dict" if names == [None] else parts
            raise ConfigError(f"key names a part of the observation, and must be {parts}; but is {key}.")
        self.vae, self.batch_size = (
            (vae or self._chosen("vae", FrameVAE())).built(spec.field(key)),
            batch_size,
        )
        self.columns = spec.columns(key)

    def _flat(self, frames: Any, first_frames: Any) -> tuple[Tensor, Tensor]:
        both = frames, frames if first_frames is None else first_frames
        flat, first = (torch.as_tensor(self.vae.field.flatten(each), device=self.device) for each in both)
        return flat, self.vae.context(first)

    def forward(self, frames: Any, first_frames: Any = None) -> Gaussian:
        """q(z|x), ``[frames, latent_size]``."""
        return self.vae.posterior(*self._flat(frames, first_frames))

    def codes(self, episode: Any) -> Tensor:
        """The places in latent space ``[frames, latent_size]`` of one ``episode``'s frames, from its first.

        They are the means of q(z|x), or what a ``RecurrentVAE`` makes of those so far.
        """
        frames, context = self._flat(episode, episode[:1])
        return self.vae.codes(frames.unsqueeze(0), context)[0][0]

    def log_likelihood(
        self,
        frames: Any,
        first_frames: Any = None,
        *,
        samples: int = 100,
        estimator: Estimator = "importance",
    ) -> Tensor:
        """An estimate of log p(x), ``[frames]``."""
        flat, context = self._flat(frames, first_frames)
        return self.vae.log_likelihood(flat, context, samples=samples, estimator=estimator)

    def take_in(self, trials: Steps, task_ids: Tensor) -> None:
        self.vae.take_in(trials, self.columns, self.sum_over_devices)
        super().take_in(trials, task_ids)

    def update(self) -> Metrics:
        count, columns = self.per_device(self.batch_size), self.columns
        windows, first = self.replay.windows_up_to(self.replay.sample_places(count), self.vae.window_steps)
        losses = self.vae.losses(windows.next_observation[..., columns], first.observation[..., columns])
        self.minimize(losses)
        return losses

    def held_out_losses(self, trials: Steps) -> Metrics:
        ends = spread_over(trials.valid, HELD_OUT_WINDOWS)
        return self.vae.losses(*frame_windows(trials, ends, self.columns, self.vae.window_steps))
