"""Adam with a rate for each network, and one gradient step in any precision."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightmeta.errors import ConfigError

# Where a decaying rate ends, as a share of its peak. Above 0, so that an extended run still learns.
FINAL_RATE = 0.05


def require_precision(precision: str) -> None:
    if precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise ConfigError(
            f"precision {precision} is not supported, because targets and densities need float32. "
            "Use 32-true, bf16-mixed or 16-mixed."
        )


def make_adam(model: nn.Module, rate: float, special_rates: Mapping[str, float | None]) -> Optimizer:
    """One fused Adam, with a group for each attribute of ``model`` and each path in ``special_rates``."""
    groups: dict[str, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owners = [path for path in special_rates if name.startswith(f"{path}.")]
            groups.setdefault(max(owners, key=len, default=name.partition(".")[0]), []).append(parameter)
    peaks = {name: special_rates.get(name) or rate for name in groups}
    return torch.optim.Adam(
        [{"params": groups[name], "name": name, "lr": peak, "peak_lr": peak} for name, peak in peaks.items()],
        fused=True,
    )


def prepare_for_device(optimizers: Iterable[Optimizer], device: torch.device, *, captured: bool) -> None:
    """Set what depends on the device. It travels in a checkpoint, which may come from another kind."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if "capturable" in group:
                group["capturable"] = captured
            if "peak_lr" in group:
                # A float would be frozen into the graph, where no schedule could reach it.
                rate = float(group["lr"])
                group["lr"] = torch.tensor(rate, device=device) if captured else rate


def decay_rates(optimizers: Iterable[Optimizer], progress: float) -> None:
    """Set each rate on a line from its peak, at ``progress`` 0, to its floor, from 1 on."""
    share = 1 - (1 - FINAL_RATE) * min(progress, 1)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(share * group.setdefault("peak_lr", float(group["lr"])))
            else:
                group["lr"] = share * group.setdefault("peak_lr", group["lr"])


def step_optimizers(
    optimizers: Iterable[Optimizer], scaler: GradScaler | None, max_norm: float | None
) -> None:
    """Step the weights that have gradients, clipping each group on its own, and clear the gradients."""
    for optimizer in optimizers:
        groups = [[p for p in group["params"] if p.grad is not None] for group in optimizer.param_groups]
        if not any(groups):
            continue
        if scaler is not None:
            scaler.unscale_(optimizer)
        if max_norm is not None:
            for parameters in filter(None, groups):
                nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
        optimizer.zero_grad()
    if scaler is not None:
        scaler.update()
