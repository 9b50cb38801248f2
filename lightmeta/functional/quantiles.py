"""Return distributions as quantiles, and the risk measures on them.

A distribution is its ``values [..., n]`` at the midpoints of n probability bins, whose ``widths`` sum to 1.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, pad

Risk = Literal["neutral", "cvar", "var", "wang", "cpw", "mean_std"]


def midpoints(widths: Tensor) -> Tensor:
    """τ̂, the middle of each bin."""
    return widths.cumsum(-1) - widths / 2


def quantile_loss(values: Tensor, fractions: Tensor, target: Tensor, mass: Tensor, kappa: float) -> Tensor:
    """mean_i Σ_j mass_j·|τ_i - 1[δ_ij < 0]|·Huber_κ(δ_ij)/κ, with δ_ij = target_j - values_i; ``[...]``.

    ``values`` and their ``fractions`` are ``[..., n]``; ``target`` and its ``mass`` are ``[..., m]``.
    """
    predicted, wanted = torch.broadcast_tensors(values.unsqueeze(-1), target.unsqueeze(-2))
    weight = (fractions.unsqueeze(-1) - (wanted < predicted).float()).abs() * mass.unsqueeze(-2)
    return (weight * huber_loss(predicted, wanted, reduction="none", delta=kappa)).sum(-1).mean(-1) / kappa


def distortion(fractions: Tensor, risk: Risk, level: float) -> Tensor:
    """g(τ), for the measures that reweight probability."""
    if risk == "cvar":
        return (fractions / level).clamp(max=1)
    if risk == "wang":
        # Φ(Φ⁻¹(τ) + η)
        return (1 + torch.erf(torch.erfinv(2 * fractions - 1) + level * 0.5**0.5)) / 2
    if risk == "cpw":
        return fractions**level / (fractions**level + (1 - fractions) ** level) ** (1 / level)
    return fractions


def risk_value(values: Tensor, widths: Tensor, risk: Risk, level: float, *, seeking: bool = False) -> Tensor:
    """What a distribution is worth under a risk measure, ``[...]``. ``seeking`` takes its mirror image."""
    if seeking:
        return -risk_value(-values.flip(-1), widths.flip(-1), risk, level)
    if risk == "var":
        fractions = midpoints(widths)
        passed = ((level - fractions[..., :-1]) / fractions.diff().clamp(min=1e-8)).clamp(0, 1)
        return values[..., 0] + (passed * values.diff()).sum(-1)
    if risk == "mean_std":
        mean = (widths * values).sum(-1, keepdim=True)
        return mean.squeeze(-1) - level * ((widths * (values - mean).square()).sum(-1) + 1e-8).sqrt()
    # Differences of g, with exact ends, so that the weights sum to 1 however steep it is.
    inner = distortion(widths.cumsum(-1)[..., :-1].clamp(0, 1), risk, level)
    return (pad(pad(inner, (1, 0)), (0, 1), value=1.0).diff() * values).sum(-1)
