"""A CUDA graph's counterpart on a CPU: an update's kernels, replayed without Python's or autograd's work."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# torch's own functions for these take half as long to call as torch.ops does.
_ARITHMETIC = {"add", "sub", "mul", "div"}
_COMMON = _ARITHMETIC | {
    "addcmul",
    "addmm",
    "baddbmm",
    "bmm",
    "cat",
    "exp",
    "lerp",
    "log",
    "mm",
    "neg",
    "sigmoid",
    "tanh",
}


class Recording(TorchDispatchMode):
    """Notes every kernel that runs inside it, backward passes included, so that ``replay`` can repeat them.

    Tensors that existed before are read and written where they are. Each new one gets a twin in memory that
    the recording owns, so a replay allocates next to nothing, and views cost nothing at all.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], object]] = []
        self._twins: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()
        # Twins whose originals have died, by size. Reusing them keeps a replay within the CPU's caches.
        self._spare: defaultdict[int, list[UntypedStorage]] = defaultdict(list)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _require_replayable(operator, args)
        result = operator(*args, **kwargs)
        if torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
            return result
        given = [tensor.untyped_storage() for tensor in _tensors((args, kwargs))]
        created = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in given]
        for tensor in created:
            self._add_twin(tensor.untyped_storage())
        args, kwargs, places = tree_map_only(Tensor, self.twin, (args, kwargs, result))
        if created:
            self._calls.append(_writing_to(places, operator, args, kwargs))
        elif operator._schema.is_mutable:
            self._calls.append(_call(operator, args, kwargs))
        return result

    def _add_twin(self, storage: UntypedStorage) -> None:
        spare = self._spare[storage.nbytes()]
        self._twins[storage] = twin = spare.pop() if spare else UntypedStorage(storage.nbytes())
        weakref.finalize(storage, spare.append, twin)

    def twin(self, tensor: Tensor) -> Tensor:
        """What stands for ``tensor`` in a replay."""
        storage = tensor.untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._twins.get(storage, storage), *layout)

    def interrupt(self, action: Callable[[Tensor], object], values: Tensor) -> None:
        """Call ``action(values)`` now, and at this point of every replay."""
        self.__exit__(None, None, None)
        try:
            action(values)
            self._calls.append(partial(action, self.twin(values)))
        finally:
            self.__enter__()

    def replay(self) -> None:
        # Autocast's conversions are among the recorded kernels.
        with torch._C._InferenceMode(True), torch._C._DisableAutocast():
            for call in self._calls:
                call()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _require_replayable(operator: OpOverload, args: Any) -> None:
    """Refuse what a CUDA graph does: reads on the host, its constants, and shapes that depend on values."""
    if operator.overloadpacket is aten.index:
        refused = any(index.dtype == torch.bool for index in _tensors(args[1]))
    else:
        by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        refused = bool(by_values) or operator.overloadpacket is aten.lift_fresh
    if refused:
        raise RuntimeError(f"{operator} cannot be captured")


def _writing_to(places: Any, operator: OpOverload, args: Any, kwargs: Any) -> Callable[[], object]:
    """The call, with its results going to ``places``."""
    if operator in (aten.clone.default, aten._to_copy.default):
        return partial(places.copy_, args[0])
    if operator is aten.relu.default:
        return partial(torch.clamp_min, args[0], 0, out=places)
    if isinstance(places, Tensor) and (variant := _out_variant(operator)):
        return _call(variant, args, kwargs | {variant._schema.arguments[-1].name: places})
    call = _call(operator, args, kwargs)
    if isinstance(places, Tensor):
        return lambda: places.copy_(call())
    return lambda: [place.copy_(new) for place, new in zip(places, call(), strict=True) if place is not None]


def _call(operator: OpOverload, args: Any, kwargs: Any) -> Callable[[], Any]:
    name = operator.overloadpacket.__name__
    if name.removesuffix("_") not in _COMMON:
        return partial(operator.op, *args, **kwargs)
    if (
        name.removesuffix("_") in _ARITHMETIC
        and args[0].dtype == torch.float32
        and not isinstance(args[1], Tensor)
    ):
        # The kernel would make this tensor in every call.
        args = (args[0], torch.tensor(args[1], dtype=torch.float32), *args[2:])
    return partial(getattr(Tensor if name.endswith("_") else torch, name), *args, **kwargs)


@cache
def _out_variant(operator: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and writes into one more."""
    packet = operator.overloadpacket
    if packet.__name__.endswith("_loss"):
        return None  # These use their output as scratch space, and resize it.
    wanted = [(argument.name, argument.type) for argument in operator._schema.arguments]
    for variant in (getattr(packet, name) for name in packet.overloads()):
        arguments = variant._schema.arguments
        if (
            arguments
            and arguments[-1].is_out
            and [(each.name, each.type) for each in arguments[:-1]] == wanted
        ):
            return None if torch.Tag.generated in variant.tags else variant
    return None
