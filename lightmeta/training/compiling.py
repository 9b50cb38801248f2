"""``torch.compile`` for an update."""

from collections.abc import Callable
from typing import TypeVar

import torch

from lightmeta.errors import TrainingError
from lightmeta.training import internals

Result = TypeVar("Result")


def compiled(update: Callable[[], Result]) -> Callable[[], Result]:
    """``update``, compiled at its first call. The gradient step opts out, and so splits it in two."""
    fused = torch.compile(update, dynamic=False)

    def run() -> Result:
        try:
            return fused()
        except internals.compiler_failure() as error:
            cause = str(error.inner_exception).partition("\n")[0]
            raise TrainingError(f"compile_losses is on, but compiling failed. {cause}") from error

    return run
