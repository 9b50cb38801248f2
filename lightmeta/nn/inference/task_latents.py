"""The task latent z, as blocks of several distributions side by side (OCEAN; Ren et al., 2020)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.functional.gaussians import from_precision
from lightmeta.functional.simplex import GAMMA_NOISE, dirichlet_kl, gamma_from_noise, gumbel_from_noise
from lightmeta.nn.part import Part
from lightmeta.settings import checks


class LatentBlock(Part):
    """A family of distributions over one part of z. Its ``parameters`` are ``[..., parameter_size]``.

    Samples are functions of standard normal noise, so that an exported agent can be given its randomness.

    Args:
        size: The length of this part; by default the method's ``latent_size``.

    Attributes:
        parameters_per_number: ``parameter_size`` over ``size``.
        noise_per_number: The same for a sample's noise. With 0 the block is certain, and pays no KL.
    """

    parameters_per_number = noise_per_number = 1

    def __init__(self, *, size: int | None = None) -> None:
        super().__init__()
        checks.positive(size=size)
        self.size = size or 0

    def build(self, latent_size: int) -> None:
        self.size = self.size or latent_size

    def constrain(self, outputs: Tensor) -> Tensor:
        """The parameters for a network's free ``outputs``."""
        return outputs

    def prior(self, like: Tensor) -> Tensor:
        """The parameters without any context, in the shape of ``like``."""
        return torch.zeros_like(like)

    def statistics(self, parameters: Tensor) -> Tensor:
        """What adds up, when factors are multiplied."""
        return parameters

    def product(self, total: Tensor, count: Tensor) -> Tensor:
        """The parameters for the ``total`` statistics of ``count [..., 1]`` factors; here their mean."""
        return total / count

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """A reparameterised sample ``[..., size]``."""
        raise NotImplementedError

    def kl(self, parameters: Tensor, others: Tensor) -> Tensor:
        """KL(parameters ‖ others) in nats, ``[...]``."""
        raise NotImplementedError

    def moments(self, parameters: Tensor) -> Gaussian:
        """The mean and the variance of each number."""
        raise NotImplementedError


class GaussianBlock(LatentBlock):
    """PEARL's latent: a diagonal Gaussian, whose prior is N(0, I)."""

    parameters_per_number = 2
    prior_variance = 1.0

    def constrain(self, outputs: Tensor) -> Tensor:
        mean, raw_variance = outputs.chunk(2, -1)
        return torch.cat([mean, softplus(raw_variance).clamp(min=1e-7)], -1)

    def prior(self, like: Tensor) -> Tensor:
        mean = torch.zeros_like(like[..., : self.size])
        return torch.cat([mean, mean + self.prior_variance], -1)

    def statistics(self, parameters: Tensor) -> Tensor:
        mean, variance = self.moments(parameters)
        precision = variance.reciprocal()
        return torch.cat([precision, precision * mean], -1)

    def product(self, total: Tensor, count: Tensor) -> Tensor:
        return torch.cat(from_precision(*total.chunk(2, -1)), -1)

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        return self.moments(parameters).sample(noise)

    def kl(self, parameters: Tensor, others: Tensor) -> Tensor:
        return self.moments(parameters).kl(self.moments(others))

    def moments(self, parameters: Tensor) -> Gaussian:
        return Gaussian(*parameters.chunk(2, -1))


class LogitNormalBlock(GaussianBlock):
    """The softmax of a Gaussian. Its KL and its moments are those of the logits.

    Args:
        prior_variance: Of each logit.
    """

    def __init__(self, *, size: int | None = None, prior_variance: float = 1.0) -> None:
        super().__init__(size=size)
        checks.positive(prior_variance=prior_variance)
        self.prior_variance = prior_variance

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        return super().sample(parameters, noise).softmax(-1)


class CategoricalBlock(LatentBlock):
    """One of ``size`` classes, as a soft Gumbel-softmax sample from logits. Its prior is uniform.

    Args:
        temperature: The lower, the nearer a sample is to one-hot.
    """

    def __init__(self, *, size: int | None = None, temperature: float = 1.0) -> None:
        super().__init__(size=size)
        checks.positive(temperature=temperature)
        self.temperature = temperature

    def product(self, total: Tensor, count: Tensor) -> Tensor:
        return total

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        return ((parameters + gumbel_from_noise(noise)) / self.temperature).softmax(-1)

    def kl(self, parameters: Tensor, others: Tensor) -> Tensor:
        ours = parameters.log_softmax(-1)
        return (ours.exp() * (ours - others.log_softmax(-1))).sum(-1)

    def moments(self, parameters: Tensor) -> Gaussian:
        chance = parameters.softmax(-1)
        return Gaussian(chance, chance * (1 - chance))


class DirichletBlock(LatentBlock):
    """Shares that sum to 1. Factors combine by the mean of their concentrations α.

    Args:
        prior_concentration: Each α of the prior.
    """

    noise_per_number = GAMMA_NOISE

    def __init__(self, *, size: int | None = None, prior_concentration: float = 1.0) -> None:
        super().__init__(size=size)
        checks.positive(prior_concentration=prior_concentration)
        self.prior_concentration = prior_concentration

    def constrain(self, outputs: Tensor) -> Tensor:
        return softplus(outputs) + 0.01

    def prior(self, like: Tensor) -> Tensor:
        return torch.full_like(like, self.prior_concentration)

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        gammas = gamma_from_noise(parameters, noise)
        return gammas / gammas.sum(-1, keepdim=True)

    def kl(self, parameters: Tensor, others: Tensor) -> Tensor:
        return dirichlet_kl(parameters, others)

    def moments(self, parameters: Tensor) -> Gaussian:
        total = parameters.sum(-1, keepdim=True)
        mean = parameters / total
        return Gaussian(mean, mean * (1 - mean) / (total + 1))


class DeterministicBlock(LatentBlock):
    """A point, which is PEARL without its bottleneck. Factors combine by their mean, and no context is 0."""

    noise_per_number = 0

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        return parameters

    def kl(self, parameters: Tensor, others: Tensor) -> Tensor:
        return torch.zeros_like(parameters[..., 0])

    def moments(self, parameters: Tensor) -> Gaussian:
        return Gaussian(parameters, torch.zeros_like(parameters))


class TaskLatent(nn.Module):
    """Independent blocks as one. Each method is ``LatentBlock``'s, on all their parameters in a row.

    Attributes:
        size: The length of z.
        parameter_size: The length of its parameters.
        noise_size: How many standard normal numbers a sample takes.
    """

    def __init__(self, blocks: Sequence[LatentBlock], latent_size: int) -> None:
        super().__init__()
        built = [block.built(latent_size) for block in blocks]
        self.blocks = nn.ModuleList(built)
        self._widths = [block.size * block.parameters_per_number for block in built]
        self._noise_widths = [block.size * block.noise_per_number for block in built]
        self.size = sum(block.size for block in built)
        self.parameter_size, self.noise_size = sum(self._widths), sum(self._noise_widths)

    @classmethod
    def of(cls, blocks: Sequence[LatentBlock] | None, latent_size: int) -> "TaskLatent":
        """That for a ``latent`` setting, which by default is one Gaussian."""
        is_list = isinstance(blocks, Sequence) and all(isinstance(block, LatentBlock) for block in blocks)
        if blocks is not None and not (is_list and blocks):
            raise ConfigError(f"latent must be a list of one or more LatentBlocks, but is {blocks}.")
        return cls(blocks or [GaussianBlock()], latent_size)

    def _each(self, parameters: Tensor, *more: Sequence[Tensor]) -> Any:
        return zip(self.blocks, _split(parameters, self._widths), *more, strict=True)

    def constrain(self, outputs: Tensor) -> Tensor:
        return _join([block.constrain(own) for block, own in self._each(outputs)])

    def prior(self, like: Tensor) -> Tensor:
        return _join([block.prior(own) for block, own in self._each(like.detach())])

    def statistics(self, parameters: Tensor) -> Tensor:
        return _join([block.statistics(own) for block, own in self._each(parameters)])

    def product(self, total: Tensor, count: Tensor) -> Tensor:
        return _join([block.product(own, count) for block, own in self._each(total)])

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        noises = _split(noise, self._noise_widths)
        return _join([block.sample(*own) for block, *own in self._each(parameters, noises)])

    def kl(self, parameters: Tensor, others: Tensor) -> Tensor:
        theirs = _split(others, self._widths)
        return torch.stack([block.kl(*own) for block, *own in self._each(parameters, theirs)]).sum(0)

    def moments(self, parameters: Tensor) -> Gaussian:
        each = [block.moments(own) for block, own in self._each(parameters)]
        return Gaussian(*map(_join, zip(*each, strict=True)))

    def posterior(self, parameters: Tensor, count: Tensor) -> "Posterior":
        """That of ``parameters``, but the prior where ``count [..., 1]`` says that nothing was seen."""
        return Posterior(self, parameters.where(count > 0, self.prior(parameters)))


class Posterior(NamedTuple):
    """A distribution over z, with any leading axes."""

    latent: TaskLatent
    parameters: Tensor

    @property
    def mean(self) -> Tensor:
        return self.latent.moments(self.parameters).mean

    @property
    def variance(self) -> Tensor:
        return self.latent.moments(self.parameters).variance

    def new_noise(self) -> Tensor:
        """Standard normal numbers for one sample, ``[..., noise_size]``."""
        return torch.randn(*self.parameters.shape[:-1], self.latent.noise_size, device=self.parameters.device)

    def sample(self, noise: Tensor | None = None) -> Tensor:
        """A reparameterised z, from the given ``noise`` or from a fresh draw."""
        return self.latent.sample(self.parameters, self.new_noise() if noise is None else noise)

    def kl(self, other: "Posterior | None" = None) -> Tensor:
        """KL(self ‖ other) in nats, ``[...]``. ``other`` is the prior by default."""
        others = self.latent.prior(self.parameters) if other is None else other.parameters
        return self.latent.kl(self.parameters, others)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Posterior":
        """Index, gather or detach along the leading axes."""
        return Posterior(self.latent, function(self.parameters))


def _split(values: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return values.split(widths, -1) if len(widths) > 1 else [values]


def _join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), -1) if len(parts) > 1 else parts[0]
