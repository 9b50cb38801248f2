"""One kernel of a recorded update, and the cheapest call that gives its bits again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightmeta import internals

aten, pytree = torch.ops.aten, internals.pytree()
Call = Callable[[], object]

# torch's own functions for these take half as long to call as torch.ops does.
_ARITHMETIC = frozenset(["add", "sub", "mul", "div"])
_PRODUCTS = frozenset(["addmm", "baddbmm", "bmm", "mm"])
_RELUS = (aten.relu.default, aten.relu_.default, aten.threshold_backward.default)
_COMMON = _ARITHMETIC | _PRODUCTS | {"addcmul", "cat", "copy", "exp", "lerp", "log", "neg", "sigmoid", "tanh"}


@dataclass(eq=False)
class Block:
    """The memory of a tensor and its views.

    Attributes:
        is_own: Whether the update created it. Then it has no ``storage`` until the replay is laid out.
    """

    size: int
    is_own: bool
    storage: UntypedStorage | None = None


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in its block."""

    block: Block
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]

    def tensor(self) -> Tensor:
        assert self.block.storage is not None
        return torch.empty(0, dtype=self.dtype).set_(self.block.storage, *self.layout)


def places_in(tree: Any) -> list[Place]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Place)]


@dataclass(eq=False)
class Kernel:
    """``results = operator(*args, **kwargs)``, with a ``Place`` for each tensor.

    Attributes:
        results: ``None`` if it creates nothing.
        writes: What it creates or changes.
        has_effect: Whether it does more than write there, such as drawing random numbers.
    """

    operator: Any
    args: Any
    writes: list[Block]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None
    has_effect: bool = False

    def __post_init__(self) -> None:
        self.inputs = places_in((self.args, self.kwargs))
        # In order, so that every run lays its memory out alike.
        self.blocks = list(dict.fromkeys([*(place.block for place in self.inputs), *self.writes]))

    def call(self) -> Call:
        args, kwargs, results = pytree.tree_map_only(
            Place, Place.tensor, (self.args, self.kwargs, self.results)
        )
        if self.operator in _RELUS and (call := _relu_in_integers(self.operator, args, results)):
            return call
        if results is None:
            return _call(self.operator, args, kwargs)
        return _writing_to(results, self.operator, args, kwargs)


def _relu_in_integers(operator: Any, args: Any, results: Any) -> Call | None:
    """A CPU converts each bf16 to compare it. As integers, the same bits have the same sign."""
    tensors = [each for each in (*args, args[0] if results is None else results) if isinstance(each, Tensor)]
    if any(each.dtype != torch.bfloat16 for each in tensors) or any(args[2:]):
        return None
    *inputs, result = (each.view(torch.int16) for each in tensors)
    if len(inputs) == 1:
        return partial(torch.clamp_min, inputs[0], 0, out=result)
    gradient, output, passes = *inputs, torch.empty_like(inputs[1])
    return lambda: torch.mul(gradient, torch.clamp(output, 0, 1, out=passes), out=result)


def _writing_to(results: Any, operator: Any, args: Any, kwargs: Any) -> Call:
    if operator in internals.copying_operators():
        return partial(results.copy_, args[0])
    if operator is aten.relu.default:
        return partial(torch.clamp_min, args[0], 0, out=results)
    results = [results] if isinstance(results, Tensor) else results
    if variant := _out_variant(operator):
        names = [each.name for each in internals.schema(variant).arguments if each.is_out]
        if len(names) == len(results) and all(isinstance(each, Tensor) for each in results):
            return _call(variant, args, kwargs | dict(zip(names, results, strict=True)))
    call = _call(operator, args, kwargs)

    def call_and_copy() -> None:
        made = call()
        for result, new in zip(results, [made] if isinstance(made, Tensor) else made, strict=True):
            if result is not None:
                result.copy_(new)

    return call_and_copy


def _call(operator: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
    if not hasattr(operator, "overloadpacket"):
        return partial(operator, *args, **kwargs)
    name = operator.overloadpacket.__name__
    if name.removesuffix("_") not in _COMMON:
        return partial(operator.op, *args, **kwargs)
    is_arithmetic = name.removesuffix("_") in _ARITHMETIC
    if is_arithmetic and args[0].dtype == torch.float32 and not isinstance(args[1], Tensor):
        # The kernel would make this tensor in every call.
        args = (args[0], torch.tensor(args[1], dtype=torch.float32), *args[2:])
    return partial(getattr(Tensor if name.endswith("_") else torch, name), *args, **kwargs)


@cache
def _out_variant(operator: Any) -> Any:
    """The overload that takes the same arguments, and writes its results into further ones."""
    packet = operator.overloadpacket
    if packet.__name__.endswith("_loss"):
        return None  # These use their output as scratch space, and resize it.
    wanted = [(argument.name, argument.type) for argument in internals.schema(operator).arguments]
    for variant in (getattr(packet, name) for name in packet.overloads()):
        arguments = internals.schema(variant).arguments
        given = [(each.name, each.type) for each in arguments if not each.is_out]
        if given == wanted and len(given) < len(arguments):
            return None if torch.Tag.generated in variant.tags else variant
    return None
