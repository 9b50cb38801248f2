"""The precisions that a method can train in, and the arithmetic that a run takes unasked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import nn

from lightmeta.errors import ConfigError
from lightmeta.training.staleness import is_library_code

# In narrower layers, converting costs what the products save.
LEAST_BF16_WIDTH = 112
# oneDNN takes 10 µs longer than MKL to begin a product.
LEAST_ONEDNN_WIDTH = 128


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
    pays = has_bf16() and _width(method) >= LEAST_BF16_WIDTH
    return "bf16-mixed" if pays and is_library_code(method) else "32-true"


@contextmanager
def fastest_products(method: nn.Module) -> Iterator[None]:
    """Inside, a wide ``method``'s float32 products go through oneDNN, where MKL would leave AVX-512 unused.

    That is on AMD's processors. torch hands oneDNN only products that it may round to bf16, and without AMX
    it rounds none.
    """
    features = torch.cpu.get_capabilities()
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    try:
        if features.get("avx512_bf16") and features.get("sse4a") and _width(method) >= LEAST_ONEDNN_WIDTH:
            products.fp32_precision = "bf16"
            if _rounds():
                products.fp32_precision = before
        yield
    finally:
        products.fp32_precision = before


def _rounds() -> bool:
    matrix = torch.full((256, 256), 1 + 2**-20)
    return not torch.equal(matrix @ torch.eye(256), matrix)


def _width(method: nn.Module) -> int:
    return max((min(weight.shape[-2:]) for weight in method.parameters() if weight.ndim in (2, 3)), default=0)
