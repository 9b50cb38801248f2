"""The precisions that a method can train in, and the one that a run takes unasked."""

from typing import Literal

import torch
from torch import nn

from lightmeta.errors import ConfigError
from lightmeta.training.staleness import is_library_code

# In narrower layers, converting costs what the products save.
LEAST_BF16_WIDTH = 112


def require_precision(precision: str) -> None:
    if precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise ConfigError(
            f"precision {precision} is not supported, because targets and densities need float32. "
            "Use 32-true, bf16-mixed or 16-mixed."
        )


def has_bf16() -> bool:
    """Whether the processor multiplies in it. Any other would emulate that, slowly."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def fastest_precision(method: nn.Module) -> Literal["32-true", "bf16-mixed"]:
    """On a CPU, for a ``method`` that learns as well in bf16. A user's own code may not be ready for that."""
    widths = [min(weight.shape[-2:]) for weight in method.parameters() if weight.ndim in (2, 3)]
    pays = has_bf16() and max(widths, default=0) >= LEAST_BF16_WIDTH
    return "bf16-mixed" if pays and is_library_code(method) else "32-true"
