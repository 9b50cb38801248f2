"""What every policy's network ends in: a distribution over actions, as a product of independent factors."""

import inspect
import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightmeta.errors import ConfigError
from lightmeta.functional import Gaussian
from lightmeta.functional.choices import choose, per_choice
from lightmeta.functional.gaussians import tanh_gaussian_log_prob
from lightmeta.nn.part import Part
from lightmeta.spec import Spec

LOG_STD_RANGE = (-5.0, 2.0)
# The logit of a forbidden value. It is finite, so that 0·log 0 is 0.
FORBIDDEN = -1e6


class Choices(NamedTuple):
    """Weighted actions that stand for a policy in an expectation, with gradients to its weights.

    Attributes:
        actions: ``[..., choices, action_size]``, or ``None`` for every discrete action in order.
        weight: ``[..., choices]``, summing to 1.
        log_prob: ``[..., choices]``.
    """

    actions: Tensor | None
    weight: Tensor
    log_prob: Tensor

    def entropy(self) -> Tensor:
        """``[...]``; exact for discrete actions, and a one-sample estimate otherwise."""
        return -(self.weight * self.log_prob).sum(-1)


class Factor:
    """A distribution over ``size`` columns of an action, for any leading axes ``[...]``.

    Likelihood ratios need ``log_prob`` and ``entropy``, and a critic's gradient needs ``choices``.
    """

    size: int

    def mode(self) -> Tensor:
        raise NotImplementedError

    def sample(self) -> Tensor:
        raise NotImplementedError

    def log_prob(self, action: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def choices(self) -> Choices:
        """Weighted samples, through which a gradient passes."""
        raise NotImplementedError


class Normal(Factor):
    """Numbers, which the env clips."""

    def __init__(self, gaussian: Gaussian) -> None:
        self.gaussian, self.size = gaussian, gaussian.mean.shape[-1]

    def mode(self) -> Tensor:
        return self.gaussian.mean

    def sample(self) -> Tensor:
        return self.gaussian.sample()

    def log_prob(self, action: Tensor) -> Tensor:
        return self.gaussian.log_prob(action)

    def entropy(self) -> Tensor:
        return self.gaussian.entropy().expand(self.gaussian.mean.shape[:-1])


class ClippedNormal(Normal):
    """The numbers as the env gets them: each bound has the mass of its tail (Fujita and Maeda, 2018)."""

    def __init__(self, gaussian: Gaussian) -> None:
        super().__init__(gaussian)
        self._terms: tuple[Tensor, Tensor, Tensor] | None = None

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """log σ√2π; how many σ the mean lies beyond -1 and 1, ``[2, ..., size]``; and log Φ of those."""
        if self._terms is None:  # Acting needs none of them.
            mean, variance = self.gaussian
            # Further out, gradients overflow.
            beyond = ((torch.stack([-mean, mean]) - 1) * variance.rsqrt()).clamp(-30, 30)
            self._terms = 0.5 * (2 * math.pi * variance).log(), beyond, torch.special.log_ndtr(beyond)
        return self._terms

    def log_prob(self, action: Tensor) -> Tensor:
        (mean, variance), (log_scale, _, log_tails) = self.gaussian, self.terms()
        low, high = log_tails.unbind()
        between = -0.5 * (action - mean).square() / variance - log_scale
        return between.where(action > -1, low).where(action < 1, high).sum(-1)

    def entropy(self) -> Tensor:
        """That of the two masses and the density between them; at most ln 4 for each number."""
        log_scale, beyond, log_tails = self.terms()
        tails, density = log_tails.exp(), (-0.5 * beyond.square()).exp() / math.sqrt(2 * math.pi)
        between = (1 - tails.sum(0)) * (log_scale + 0.5) + 0.5 * (beyond * density).sum(0)
        return (between - (tails * log_tails).sum(0)).sum(-1)


class TanhNormal(Factor):
    """Numbers a = tanh(μ + σε)."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std, self.size = mean, log_std, mean.shape[-1]

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def sample(self) -> Tensor:
        return (self.mean + self.log_std.exp() * torch.randn_like(self.mean)).tanh()

    def choices(self) -> Choices:
        noise = torch.randn_like(self.mean)
        pre_tanh = self.mean + self.log_std.exp() * noise
        log_prob = tanh_gaussian_log_prob(pre_tanh, noise, self.log_std).unsqueeze(-1)
        return Choices(pre_tanh.tanh().unsqueeze(-2), torch.ones_like(log_prob), log_prob)


class Softmaxes(Factor):
    """One softmax for each choice, over the values that ``mask [..., action_size]`` allows."""

    def __init__(self, logits: Tensor, groups: Sequence[int], mask: Tensor | None) -> None:
        self.groups, self.size = groups, logits.shape[-1]
        self.logits = logits if mask is None else logits.masked_fill(mask[..., -self.size :] == 0, FORBIDDEN)
        self._log_probs: Tensor | None = None

    def log_probs(self) -> Tensor:
        """Of every value, ``[..., size]``."""
        if self._log_probs is None:
            self._log_probs = per_choice(lambda part: part.log_softmax(-1), self.logits, self.groups)
        return self._log_probs

    def mode(self) -> Tensor:
        return per_choice(partial(choose, deterministic=True), self.logits, self.groups)

    def sample(self) -> Tensor:
        return per_choice(partial(choose, deterministic=False), self.logits, self.groups)

    def log_prob(self, action: Tensor) -> Tensor:
        return (self.log_probs() * action).sum(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs().exp() * self.log_probs()).sum(-1)

    def choices(self) -> Choices:
        """One sample, with the gradient of its probabilities (straight-through) and of the exact entropy."""
        action, probs, entropy = self.sample(), self.log_probs().exp(), self.entropy()
        log_prob = (self.log_prob(action).detach() - (entropy - entropy.detach())).unsqueeze(-1)
        return Choices((action + (probs - probs.detach())).unsqueeze(-2), torch.ones_like(log_prob), log_prob)


class Head:
    """The product of an action's factors: one over its numbers, and then one over its choices."""

    def __init__(self, *factors: Factor) -> None:
        self.factors = factors

    def act(self, *, deterministic: bool) -> Tensor:
        """The mode or a sample, ``[..., action_size]``."""
        return _joined([factor.mode() if deterministic else factor.sample() for factor in self.factors])

    def log_prob(self, action: Tensor) -> Tensor:
        parts = action.split([factor.size for factor in self.factors], -1)
        return _total(factor.log_prob(part) for factor, part in zip(self.factors, parts, strict=True))

    def entropy(self) -> Tensor:
        return _total(factor.entropy() for factor in self.factors)

    def choices(self) -> Choices:
        """Every action if there is only one choice to make, so that expectations are exact. Else samples."""
        first, *others = self.factors
        if not others and isinstance(first, Softmaxes) and len(first.groups) == 1:
            return Choices(None, first.log_probs().exp(), first.log_probs())
        drawn: Any = [factor.choices() for factor in self.factors]
        weight = drawn[0].weight  # Only a mixture draws several, and it comes first.
        actions = _joined([each.actions.expand(*weight.shape, -1) for each in drawn])
        return Choices(actions, weight, _total(each.log_prob for each in drawn))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def _total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(operator.add, terms)


def masking(mask: Tensor | None) -> dict[str, Tensor]:
    """The keyword that hands a policy its mask. A policy for envs without masks need not take it."""
    return {} if mask is None else {"mask": mask}


def require_masking(part: Part, spec: Spec, setting: str) -> None:
    """Refuse a user's policy that could not obey the env's masks."""
    for name in ("forward", "act") * spec.has_action_mask:
        if "mask" not in inspect.signature(getattr(part, name)).parameters:
            raise ConfigError(
                f"{setting} is a {type(part).__name__}, whose {name} takes no mask, but this env masks its "
                "actions. Give it the argument mask=None."
            )


def require_actions(part: Part, spec: Spec, *, discrete: bool, setting: str = "policy") -> None:
    """Refuse actions that hold a number if ``discrete``, and otherwise those that hold none."""
    if discrete == bool(spec.actions.numbers):
        needed, found = ("Discrete", "Box") if discrete else ("Box", "Discrete")
        raise ConfigError(
            f"{setting} is a {type(part).__name__}, which needs {needed} actions, but this env has {found} "
            f"actions. Set {setting} to null to get one that fits."
        )
