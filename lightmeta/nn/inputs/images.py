"""Networks on images, and the reading of observations that hold some."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from lightmeta.functional.images import random_shift
from lightmeta.nn.inputs.normalizer import Normalizer, StepFeatures, scale_pixels
from lightmeta.nn.layers import orthogonal
from lightmeta.nn.part import Part
from lightmeta.settings import checks
from lightmeta.spaces import Field
from lightmeta.spec import Experience, Spec, Steps, Transitions


class ImageEncoder(Part):
    """Maps images ``[n, height, width, channels]`` in [-1, 1] to features ``[n, size]``.

    Attributes:
        size: The number of features.
        max_shift: Training moves each image by up to this many pixels.
    """

    size: int
    max_shift = 0

    def build(self, height: int, width: int, channels: int) -> None:
        """Create the layers."""
        raise NotImplementedError


class ConvEncoder(ImageEncoder):
    """Convolutions that each halve the image, then a normalised linear layer, as in DrQ.

    Args:
        channels: The width of each convolution.
        size: The number of features.
        max_shift: Actor-critic methods move each training image by up to this many pixels.
    """

    def __init__(self, *, channels: Sequence[int] = (16, 32, 32), size: int = 32, max_shift: int = 1) -> None:
        super().__init__()
        checks.positive(channels=channels, size=size)
        checks.non_negative(max_shift=max_shift)
        self.channels, self.size, self.max_shift = channels, size, max_shift

    def build(self, height: int, width: int, channels: int) -> None:
        sizes, shrink = [channels, *self.channels], 2 ** len(self.channels)
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Conv2d(*pair, 3, 2, 1), nn.ReLU())]
        flat = sizes[-1] * math.ceil(height / shrink) * math.ceil(width / shrink)
        self.network = orthogonal(
            nn.Sequential(*layers, nn.Flatten(), nn.Linear(flat, self.size)), output_gain=1
        )
        self.norm = nn.LayerNorm(self.size)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.network(images.permute(0, 3, 1, 2)).float()).tanh()


class FlatPixels(ImageEncoder):
    """No encoder: every pixel is a feature."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, height: int, width: int, channels: int) -> None:
        self.size = height * width * channels

    def forward(self, images: Tensor) -> Tensor:
        return images.flatten(1)


class SeeingPart(Part):
    """A part that reads observations for itself, through its own copy of its method's ``image_encoder``."""

    image_encoder: ImageEncoder | None = None

    def seeing(self, image_encoder: ImageEncoder | None) -> Self:
        """A copy, whose ``build`` will use this encoder."""
        part = copy.copy(self)
        vars(part)["image_encoder"] = image_encoder  # Not as a submodule: it has no layers yet.
        return part


class ConvDecoder(nn.Module):
    """Maps ``[..., feature_size]`` to the flat pixels of one image field, in about [-1, 1]."""

    def __init__(self, feature_size: int, field: Field, widths: Sequence[int]) -> None:
        super().__init__()
        self.shape = height, width, channels = field.image_shape
        grid = (widths[0], *(math.ceil(side / 2 ** len(widths)) for side in (height, width)))
        layers: list[nn.Module] = [nn.Linear(feature_size, math.prod(grid)), nn.Unflatten(-1, grid)]
        for before, after in pairwise([*widths, channels]):
            layers += [nn.SiLU(), nn.ConvTranspose2d(before, after, 4, 2, 1)]
        self.network = nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        images = self.network(features.flatten(0, -2)).float()[:, :, : self.shape[0], : self.shape[1]]
        return images.permute(0, 2, 3, 1).reshape(*features.shape[:-1], -1)


class Perception(nn.Module):
    """Turns raw observations into features: the numbers as they are normalised, then each image's encoding.

    Attributes:
        size: The number of features.
        spec: The env's, as a network that reads those features sees it.
    """

    def __init__(self, spec: Spec, encoder: ImageEncoder | None) -> None:
        super().__init__()
        checks.instance_of(ImageEncoder, image_encoder=encoder)
        self.fields, self.vector_size = spec.image_fields, spec.vector_size
        encoder = encoder or (FlatPixels() if spec.flat_pixels else ConvEncoder())
        encoders = [encoder.built(*field.image_shape) for field in self.fields]
        self.encoders = nn.ModuleList(encoders)
        self.size = spec.vector_size + sum(each.size for each in encoders)
        seen = (Field(shape=(self.size,)),) if self.fields else spec.observation_fields
        self.spec, self.observation_size = (
            dataclasses.replace(spec, observation_fields=seen),
            spec.observation_size,
        )

    def images(
        self, observation: Tensor, normalizer: Normalizer | None = None, *, augment: bool = False
    ) -> list[Tensor]:
        """The features ``[..., size]`` of each image in a raw ``observation [..., observation_size]``."""
        scaled = normalizer.pixels if normalizer else scale_pixels
        return self._encoded(scaled(observation[..., self.vector_size :]), augment) if self.fields else []

    def _encoded(self, pixels: Tensor, augment: bool) -> list[Tensor]:
        features, parts = [], pixels.split([field.size for field in self.fields], -1)
        for field, encoder, part in zip(self.fields, self.encoders, parts, strict=True):
            assert isinstance(encoder, ImageEncoder)
            images = part.reshape(-1, *field.image_shape)
            if augment and encoder.max_shift:
                images = random_shift(images, encoder.max_shift)
            features.append(encoder(images).view(*pixels.shape[:-1], -1))
        return features

    def encode(self, features: Tensor, *, augment: bool = False) -> Tensor:
        """``features`` that begin with a normalised observation, with encodings in place of its pixels."""
        if not self.fields:
            return features
        numbers, pixels, rest = features.tensor_split([self.vector_size, self.observation_size], -1)
        return torch.cat([numbers, *self._encoded(pixels, augment), rest], -1)

    def encode_transitions(self, batch: Transitions) -> Transitions:
        """``encode`` for both of a batch's features. Images are augmented."""
        with torch.no_grad():
            after = self.encode(batch.next_features, augment=True)
        return batch._replace(features=self.encode(batch.features, augment=True), next_features=after)

    def forward(self, observation: Tensor, normalizer: Normalizer, *, augment: bool = False) -> Tensor:
        if not self.fields:
            return normalizer.observation(observation)
        numbers = normalizer.observation(observation[..., : self.vector_size])
        return torch.cat([numbers, *self.images(observation, normalizer, augment=augment)], -1)

    def transitions(self, steps: Steps, normalizer: Normalizer) -> Transitions:
        """Raw steps for a learner whose only features are these. Images are augmented."""
        return self.encode_transitions(normalizer.transitions(steps))

    def step_features(
        self, steps: Steps | Experience, normalizer: Normalizer, *, augment: bool = False
    ) -> StepFeatures:
        """``Normalizer.step_features``, with features in place of images."""
        if not self.fields:
            return normalizer.step_features(steps)
        pair = steps.observation, steps.next_observation
        first, last = (observation[..., : self.vector_size] for observation in pair)
        numbers = normalizer.step_features(Experience(first, steps.action, steps.reward, last))
        before, after = (
            torch.cat(self.images(observation, normalizer, augment=augment), -1) for observation in pair
        )
        return numbers._replace(
            observation=torch.cat([numbers.observation, before], -1),
            next_observation=torch.cat([numbers.next_observation, after], -1),
            change=torch.cat([numbers.change, after - before], -1),
        )


def seen_spec(spec: Spec, encoder: ImageEncoder | None) -> Spec:
    """``Perception(spec, encoder).spec``, for a part that is built before its method's perception is."""
    return Perception(spec, encoder).spec
