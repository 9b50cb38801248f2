"""Variational autoencoders of one part of an observation: a vector or an image."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.functional.likelihood import Estimator, estimate_log_likelihood
from lightmeta.functional.sequences import episode_clock, gather_steps
from lightmeta.nn.inputs.images import ConvDecoder, ConvEncoder
from lightmeta.nn.inputs.moments import RunningMoments
from lightmeta.nn.inputs.normalizer import scale_pixels
from lightmeta.nn.layers import MLP, normalized_mlp
from lightmeta.nn.memory.gru import GRUMemory
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spaces import Field
from lightmeta.spec import Steps

LOG_VARIANCE_RANGE = (-12.0, 4.0)

# The defaults suit numbers of this spread, no further than the second from 0. Others are rescaled.
SUITED_SPREAD = (0.01, 5.0)


class FrameVAE(Part):
    """q(z|x) and p(x|z) of single frames, with the prior N(0, I).

    A frame is raw and flat, ``[..., size]``. Likelihoods are those of a vector as it is, and of an image on
    [0, 1]. A *context* ``[..., context_size]`` and a *memory* are empty here, and the variants fill them.

    Args:
        latent_size: The size of z.
        decoder: ``bernoulli``, for data on [0, 1]; or ``gaussian`` with a fixed ``variance``; or ``learned``,
            a Gaussian with one learned variance for each number of a vector, and one for a whole image.
        variance: The fixed variance, or where a learned one starts.
        kl_weight: β.
        hidden_sizes: The widths of the encoder's and the decoder's fully connected layers.
        channels: The widths of an image's convolutions. Without any, it is read as a vector of pixels.

    Attributes:
        window_steps: The consecutive frames that ``losses`` learns from.
    """

    context_size, memory_size, window_steps = 0, 0, 1
    centre: Tensor
    unit: Tensor
    calibrated: Tensor

    def __init__(
        self,
        *,
        latent_size: int = 4,
        decoder: Literal["bernoulli", "gaussian", "learned"] = "gaussian",
        variance: float = 0.02,
        kl_weight: float = 1.0,
        hidden_sizes: Sequence[int] = (64, 64),
        channels: Sequence[int] = (),
    ) -> None:
        super().__init__()
        checks.one_of(["bernoulli", "gaussian", "learned"], decoder=decoder)
        checks.positive(latent_size=latent_size, variance=variance)
        checks.positive(hidden_sizes=hidden_sizes, channels=channels)
        checks.non_negative(kl_weight=kl_weight)
        self.latent_size, self.kind, self.variance, self.kl_weight = latent_size, decoder, variance, kl_weight
        self.hidden_sizes, self.channels = hidden_sizes, channels

    def build(self, field: Field) -> None:
        self.field, self.is_image = field, field.kind == "image"
        if self.channels and not self.is_image:
            raise ConfigError("channels are for images, but the VAE's data is a vector. Leave them out.")
        self.reader, size = self._new_reader()
        self.encoder = normalized_mlp(size + self.context_size, self.hidden_sizes, 2 * self.latent_size)
        inputs, width = self.latent_size + self.context_size, 64 if self.channels else field.size
        dense = MLP(inputs, self.hidden_sizes[::-1], width, activation=nn.SiLU, output_scale=0.1)
        self.decoder = nn.Sequential(dense)
        if self.channels:
            self.decoder.append(ConvDecoder(width, field, self.channels[::-1]))
        log_variance = torch.full((1 if self.is_image else field.size,), math.log(self.variance))
        self.log_variance = nn.Parameter(log_variance, requires_grad=self.kind == "learned")
        self.register_buffer("centre", torch.zeros_like(log_variance))
        self.register_buffer("unit", torch.ones_like(log_variance))
        self.register_buffer("calibrated", torch.tensor(False))

    def calibrate(self, frames: Tensor, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        """Bring each number of a vector to a size that suits it, by the first ``frames [n, size]``."""
        if self.calibrated or self.is_image or self.kind == "bernoulli":
            return
        moments = RunningMoments(self.field.size).to(frames.device)
        moments.update(frames, sum_over_devices)
        (least, most), spread = SUITED_SPREAD, moments.spread
        self.unit.copy_(torch.where((spread > 0) & ((spread < least) | (spread > most)), 2 * spread, 1))
        self.centre.copy_(moments.shift * (moments.shift.abs() > most * self.unit))
        self.calibrated.fill_(True)

    def _scaled(self, frames: Tensor) -> Tensor:
        return frames / 255 if self.is_image else (frames - self.centre) / self.unit

    def _new_reader(self) -> tuple[ConvEncoder | None, int]:
        if not self.channels:
            return None, self.field.size
        return ConvEncoder(channels=self.channels, size=64).built(*self.field.image_shape), 64

    def _read(self, frames: Tensor, reader: ConvEncoder | None) -> Tensor:
        if reader is None:
            return self._scaled(frames)
        return reader(scale_pixels(frames).reshape(-1, *self.field.image_shape)).view(*frames.shape[:-1], -1)

    def take_in(self, trials: Steps, columns: slice, sum_over_devices: Callable[[Tensor], Tensor]) -> None:
        """Refuse frames that the decoder has no likelihood for, and calibrate by the others."""
        frames = trials.next_observation[..., columns]
        if self.kind == "bernoulli" and not self.is_image and ((frames < 0) | (frames > 1)).any():
            raise ConfigError(
                f"decoder is bernoulli, which needs numbers on [0, 1], but the data runs from "
                f"{frames.min():.3g} to {frames.max():.3g}. Use gaussian or learned."
            )
        self.calibrate(frames[trials.valid.bool()], sum_over_devices)

    def context(self, first_frame: Tensor) -> Tensor:
        """z_c, what an episode's first frame says of all its frames."""
        return first_frame[..., :0]

    def posterior(self, frames: Tensor, context: Tensor) -> Gaussian:
        """q(z|x, z_c)."""
        mean, log_variance = self.encoder(_joined(self._read(frames, self.reader), context)).chunk(2, -1)
        return Gaussian(mean, log_variance.clamp(*LOG_VARIANCE_RANGE).exp())

    def codes(self, frames: Tensor, context: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The places in latent space of ``frames [batch, time, size]``, and the memory after them."""
        return self.posterior(frames, context.unsqueeze(1)).mean, frames[:, 0, :0]

    def decode(self, z: Tensor, context: Tensor) -> Tensor:
        """The mean of p(x|z, z_c), as a raw frame."""
        output = self.decoder(_joined(z, context))
        mean = output.sigmoid() if self.kind == "bernoulli" else output
        return 255 * mean.clamp(0, 1) if self.is_image else mean * self.unit + self.centre

    def log_prob(self, frames: Tensor, z: Tensor, context: Tensor) -> Tensor:
        """log p(x|z, z_c), ``[...]``, where ``z`` may have more leading axes."""
        output, target = self.decoder(_joined(z, context)), self._scaled(frames)
        if self.kind == "bernoulli":
            errors = binary_cross_entropy_with_logits(output, target.expand_as(output), reduction="none")
            return -errors.sum(-1)
        density = Gaussian(output, self.log_variance.clamp(*LOG_VARIANCE_RANGE).exp())
        return density.log_prob(target) - self.unit.log().sum()

    def log_likelihood(
        self, frames: Tensor, context: Tensor, *, samples: int = 10, estimator: Estimator = "importance"
    ) -> Tensor:
        """An estimate of log p(x|z_c), ``[...]``."""
        log_prob = partial(self.log_prob, frames, context=context)
        return estimate_log_likelihood(log_prob, self.posterior(frames, context), samples, estimator)

    def losses(self, frames: Tensor, first_frame: Tensor) -> dict[str, Tensor]:
        """-log p(x|z) and β·KL(q ‖ p), for ``frames [batch, time, n]`` and ``first_frame [batch, n]``."""
        context = self.context(first_frame).unsqueeze(1)
        posterior = self.posterior(frames, context)
        error = -self.log_prob(frames, posterior.sample(), context).mean()
        return {"reconstruction_loss": error, "kl_loss": self.kl_weight * posterior.kl().mean()}


def frame_windows(trials: Steps, ends: Tensor, columns: slice, length: int) -> tuple[Tensor, Tensor]:
    """What ``losses`` takes, for the windows that end with steps ``ends [trials, n]`` of ``trials``."""
    first = ends - episode_clock(trials.episode_start).gather(1, ends)
    times = ends.unsqueeze(-1) + torch.arange(1 - length, 1, device=ends.device)
    times = times.maximum(first.unsqueeze(-1))
    frames = gather_steps(trials.next_observation[..., columns], times.flatten(1))
    first_frames = gather_steps(trials.observation[..., columns], first)
    return frames.view(-1, length, frames.shape[-1]), first_frames.flatten(0, 1)


def _joined(values: Tensor, context: Tensor) -> Tensor:
    return torch.cat([values, context.expand(*values.shape[:-1], -1)], -1) if context.shape[-1] else values


class ContextVAE(FrameVAE):
    """The CC-VAE (Nair et al., 2019): both halves also read a code z_c of the episode's first frame.

    What stays the same in an episode comes free through z_c, so z holds only what changes.

    Args:
        context_size: The size of z_c.
    """

    def __init__(self, *, context_size: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.positive(context_size=context_size)
        self.context_size = context_size

    def build(self, field: Field) -> None:
        super().build(field)
        self.context_reader, size = self._new_reader()
        self.context_encoder = MLP(size, self.hidden_sizes, self.context_size)

    def context(self, first_frame: Tensor) -> Tensor:
        return self.context_encoder(self._read(first_frame, self.context_reader))


class RecurrentVAE(FrameVAE):
    """As in ROLL (Wang et al., 2020): a GRU reads the frames' means, and gives codes that survive occlusion.

    A code is trained to decode to its frame, while some of the frames that it reads are blacked out.

    Args:
        memory_size: The GRU's width.
        window_steps: The length of a training sequence.
        masked_share: The share of frames that are blacked out.
        detach_means: Keep that loss from training the frame encoder.
    """

    def __init__(
        self,
        *,
        memory_size: int = 32,
        window_steps: int = 8,
        masked_share: float = 0.2,
        detach_means: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        checks.positive(memory_size=memory_size, window_steps=window_steps)
        checks.fraction(masked_share=masked_share)
        self.memory_size, self.window_steps = memory_size, window_steps
        self.masked_share, self.detach_means = masked_share, detach_means

    def build(self, field: Field) -> None:
        super().build(field)
        self.memory = GRUMemory(size=self.memory_size).built(self.latent_size, self.window_steps)
        self.head = MLP(self.memory_size, (), self.latent_size)

    def codes(self, frames: Tensor, context: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        means, _ = super().codes(frames, context)
        memory = means.new_zeros(means.shape[0], self.memory_size) if memory is None else memory
        means = means.detach() if self.detach_means else means
        if means.shape[1] == 1:  # A single step is what an agent takes, and that must be exportable.
            states = self.memory.step({"summary": memory}, means[:, 0])["summary"].unsqueeze(1)
        else:
            states = self.memory(means, memory)
        return self.head(states), states[:, -1]

    def losses(self, frames: Tensor, first_frame: Tensor) -> dict[str, Tensor]:
        context = self.context(first_frame)
        shown = torch.rand_like(frames[..., :1]) >= self.masked_share
        codes, _ = self.codes(frames.where(shown, self.centre), context)
        memory_loss = -self.log_prob(frames, codes, context.unsqueeze(1)).mean()
        return super().losses(frames, first_frame) | {"memory_loss": memory_loss}
