"""The stochastic part z of a world model's state."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightmeta.functional import Gaussian
from lightmeta.functional.choices import choose
from lightmeta.nn.part import Part
from lightmeta.settings import checks


class Latent(Part):
    """A family of distributions over z, each given by a network's ``outputs [..., output_size]``.

    Attributes:
        size: The length of z.
        output_size: The length of the outputs.
    """

    size: int
    output_size: int

    def sample(self, outputs: Tensor, *, deterministic: bool = False) -> Tensor:
        """A z ``[..., size]`` that passes gradients: a sample, or the likeliest."""
        raise NotImplementedError

    def kl(self, outputs: Tensor, others: Tensor) -> Tensor:
        """KL(outputs ‖ others) in nats, ``[...]``."""
        raise NotImplementedError


class CategoricalLatent(Latent):
    """DreamerV3's one-hot variables, with straight-through gradients.

    Args:
        variables: How many there are.
        classes: The values of each.
        uniform_share: How much of the uniform distribution is mixed in, which keeps the KL finite.
    """

    def __init__(self, *, variables: int = 8, classes: int = 8, uniform_share: float = 0.01) -> None:
        super().__init__()
        checks.positive(variables=variables, classes=classes, uniform_share=uniform_share)
        checks.fraction(uniform_share=uniform_share)
        self.shape, self.uniform_share = (variables, classes), uniform_share
        self.size = self.output_size = variables * classes

    def probabilities(self, outputs: Tensor) -> Tensor:
        softmax = outputs.unflatten(-1, self.shape).softmax(-1)
        return (1 - self.uniform_share) * softmax + self.uniform_share / self.shape[1]

    def sample(self, outputs: Tensor, *, deterministic: bool = False) -> Tensor:
        probabilities = self.probabilities(outputs)
        fixed = probabilities.detach()
        return (choose(fixed.log(), deterministic=deterministic) + (probabilities - fixed)).flatten(-2)

    def kl(self, outputs: Tensor, others: Tensor) -> Tensor:
        ours, theirs = self.probabilities(outputs), self.probabilities(others)
        return (ours * (ours.log() - theirs.log())).sum((-1, -2))


class GaussianLatent(Latent):
    """PlaNet's diagonal Gaussian.

    Args:
        size: The length of z.
        min_std: The least σ.
    """

    def __init__(self, *, size: int = 16, min_std: float = 0.1) -> None:
        super().__init__()
        checks.positive(size=size, min_std=min_std)
        self.size, self.output_size, self.min_std = size, 2 * size, min_std

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw_std = outputs.chunk(2, -1)
        return mean, softplus(raw_std) + self.min_std

    def sample(self, outputs: Tensor, *, deterministic: bool = False) -> Tensor:
        mean, std = self.moments(outputs)
        return mean if deterministic else mean.addcmul(std, torch.randn_like(mean))

    def kl(self, outputs: Tensor, others: Tensor) -> Tensor:
        ours, theirs = (Gaussian(mean, std.square()) for mean, std in map(self.moments, (outputs, others)))
        return ours.kl(theirs)
