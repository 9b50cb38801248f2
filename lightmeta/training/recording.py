"""A CUDA graph's counterpart on a CPU: an update's kernels, replayed without Python's or autograd's work."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from lightmeta import internals
from lightmeta.training.capture import first_line

aten, pytree = torch.ops.aten, internals.pytree()
DispatchMode: Any = internals.dispatch_mode()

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


class Recording(DispatchMode):
    """Notes every kernel that runs inside it, backward passes included, so that ``replay`` can repeat them.

    Tensors that existed before are read and written where they are. Each new one gets a twin in memory that
    the recording owns, so a replay allocates next to nothing, and views cost nothing at all.

    Attributes:
        failure: Why it cannot be replayed. The work inside runs to its end all the same.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failure: str | None = None
        self._calls: list[Callable[[], object]] = []
        self._twins: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()
        # Twins whose originals have died, by size. Reusing them keeps a replay within the CPU's caches.
        self._spare: defaultdict[int, list[UntypedStorage]] = defaultdict(list)
        self._written: set[UntypedStorage] = set()

    def __enter__(self) -> Self:
        self._reads = _HostReads(self.give_up).__enter__()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._reads.__exit__(*details)
        del self._reads

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not self.failure:
            try:
                self._note(operator, args, kwargs or {}, result)
            except Exception as error:
                self.give_up(first_line(error))
        return result

    def give_up(self, reason: str) -> None:
        self.failure = self.failure or reason

    def _note(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        _require_replayable(operator, args)
        if torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
            return
        given = [tensor.untyped_storage() for tensor in _tensors((args, kwargs))]
        created = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in given]
        for tensor in created:
            self._add_twin(tensor.untyped_storage())
        if mutable := internals.schema(operator).is_mutable:
            self._written.update(
                each for each in _written_by(operator, args, kwargs) if each not in self._twins
            )
        args, kwargs, places = pytree.tree_map_only(Tensor, self.twin, (args, kwargs, result))
        if created:
            self._calls.append(_writing_to(places, operator, args, kwargs))
        elif mutable:
            self._calls.append(_call(operator, args, kwargs))

    def _add_twin(self, storage: UntypedStorage) -> None:
        spare = self._spare[storage.nbytes()]
        self._twins[storage] = twin = spare.pop() if spare else UntypedStorage(storage.nbytes())
        weakref.finalize(storage, spare.append, twin)

    def twin(self, tensor: Tensor) -> Tensor:
        """What stands for ``tensor`` in a replay."""
        storage = tensor.untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._twins.get(storage, storage), *layout)

    def aside(self, work: Callable[[], Any]) -> Any:
        """Do ``work`` without noting it."""
        self.__exit__(None, None, None)
        try:
            return work()
        finally:
            self.__enter__()

    def interrupt(self, action: Callable[[Tensor], object], values: Tensor) -> None:
        """Call ``action(values)`` now, and at this point of every replay."""
        self.aside(partial(action, values))
        self._calls.append(partial(action, self.aside(partial(self.twin, values))))

    def replay(self) -> None:
        # Autocast's conversions are among the recorded kernels.
        with internals.bare_kernels():
            for call in self._calls:
                call()

    def snapshot(self) -> Callable[[], None]:
        """A function that takes back whatever replays do from now on."""
        copies, stream = [(each, each.clone()) for each in self._written], torch.get_rng_state()

        def restore() -> None:
            for storage, copy in copies:
                storage.copy_(copy)
            torch.set_rng_state(stream)

        return restore


class _HostReads(TorchFunctionMode):
    """Reports the reads that run no kernel."""

    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in ("tolist", "numpy", "__array__"):
            self._report(f"{name} cannot be captured")
        return function(*args, **kwargs or {})


def check_against_eager() -> None:
    """Raise unless the replays of a small update give the bits that running it does."""

    def trained(replays: bool) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        weight = torch.randn(4, 3, generator=generator).requires_grad_()
        optimizer = torch.optim.Adam([weight], lr=0.1, fused=True)

        def update() -> None:
            inputs = torch.randn(5, 4, generator=generator)
            ((inputs @ weight).relu() + 1).log()[:, 1:].mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        update()
        with Recording() if replays else nullcontext() as recording:
            update()
        if recording and recording.failure:
            raise RuntimeError(recording.failure)
        for _ in range(2):
            recording.replay() if recording else update()
        return weight.detach()

    if not torch.equal(trained(replays=True), trained(replays=False)):
        raise RuntimeError("a replay differs from the update that it recorded")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _written_by(operator: Any, args: Any, kwargs: Any) -> list[UntypedStorage]:
    arguments = internals.schema(operator).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    return [tensor.untyped_storage() for tensor in _tensors(written)]


def _require_replayable(operator: Any, args: Any) -> None:
    """Refuse what a CUDA graph does: reads on the host, its constants, and shapes that depend on values."""
    if operator.overloadpacket is aten.index:
        refused = any(index.dtype == torch.bool for index in _tensors(args[1]))
    else:
        by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        refused = bool(by_values) or operator.overloadpacket is aten.lift_fresh
    if refused:
        raise RuntimeError(f"{operator} cannot be captured")


def _writing_to(places: Any, operator: Any, args: Any, kwargs: Any) -> Callable[[], object]:
    """The call, with its results going to ``places``."""
    if operator in internals.copying_operators():
        return partial(places.copy_, args[0])
    if operator is aten.relu.default:
        return partial(torch.clamp_min, args[0], 0, out=places)
    if isinstance(places, Tensor) and (variant := _out_variant(operator)):
        return _call(variant, args, kwargs | {internals.schema(variant).arguments[-1].name: places})
    call = _call(operator, args, kwargs)
    if isinstance(places, Tensor):
        return lambda: places.copy_(call())
    return lambda: [place.copy_(new) for place, new in zip(places, call(), strict=True) if place is not None]


def _call(operator: Any, args: Any, kwargs: Any) -> Callable[[], Any]:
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
def _out_variant(operator: Any) -> Any:
    """The overload that takes the same arguments, and writes into one more."""
    packet = operator.overloadpacket
    if packet.__name__.endswith("_loss"):
        return None  # These use their output as scratch space, and resize it.
    wanted = [(argument.name, argument.type) for argument in internals.schema(operator).arguments]
    for variant in (getattr(packet, name) for name in packet.overloads()):
        arguments = internals.schema(variant).arguments
        if (
            arguments
            and arguments[-1].is_out
            and [(each.name, each.type) for each in arguments[:-1]] == wanted
        ):
            return None if torch.Tag.generated in variant.tags else variant
    return None
