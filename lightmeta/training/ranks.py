"""Keeping several processes in agreement."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightmeta.training.capture import aside, is_capturing, outside_graph


@lru_cache(maxsize=1)
def _host_group(world: object) -> Any:
    """All ranks of ``world``, joined through main memory. NCCL would stage every replay on rank 0's GPU."""
    return dist.new_group(backend="gloo")


@torch.compiler.disable
def _all_reduce(values: Tensor) -> None:
    outside_graph(dist.all_reduce, values)


class Ranks:
    """The collectives that training needs. With one process, each does nothing."""

    def __init__(self, count: int = 1, index: int = 0) -> None:
        self.count, self.index = count, index

    def sum(self, values: Tensor) -> Tensor:
        """Sum ``values`` over the ranks, in place."""
        if self.count > 1:
            _all_reduce(values)
        return values

    def maximum(self, values: Tensor) -> Tensor:
        """The greatest of ``values`` over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def any(self, flag: bool, device: torch.device) -> bool:
        """Whether ``flag`` is true on any rank."""
        return flag if self.count == 1 else bool(self.maximum(torch.tensor(int(flag), device=device)))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's ``value`` on rank 0. The others get a list of ``None``."""
        if self.count == 1:
            return [value]
        values = [None] * self.count
        dist.gather_object(
            value, values if self.index == 0 else None, dst=0, group=_host_group(dist.group.WORLD)
        )
        return values

    def share(self, value: Any) -> list[Any]:
        """Every rank's ``value``, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def first(self, reason: str | None) -> str | None:
        """The first ``reason`` that any rank has."""
        return next(filter(None, self.share(reason)), None)

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Give every rank the mean gradient, with one all-reduce."""
        if self.count == 1:
            return
        # A captured update takes the same branches on every rank, and cannot read flags back.
        present = [parameter.grad is not None for parameter in parameters]
        static = is_capturing() and all(each == present for each in aside(partial(self.share, present)) or ())
        if static:
            parameters = [parameter for parameter in parameters if parameter.grad is not None]
        parts = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        flags = parts[0].new_zeros(0) if static else parts[0].new_tensor(present)
        flat = self.sum(torch.cat([*parts, flags])).div_(self.count)
        *means, flags = flat.split([*map(len, parts), len(flags)])
        used = [True] * len(parameters) if static else flags.bool().tolist()
        for parameter, mean, anywhere in zip(parameters, means, used, strict=True):
            parameter.grad = mean.view_as(parameter) if anywhere else None

    def agree_on(self, tensors: Iterable[Tensor]) -> bool:
        """Whether every rank holds the same values, judged by a checksum."""
        if self.count == 1:
            return True
        checksum = torch.stack([tensor.detach().double().sum() for tensor in tensors]).sum()
        return bool(self.maximum(torch.stack([checksum, -checksum])).sum() == 0)
