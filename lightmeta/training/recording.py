"""A CUDA graph's counterpart on a CPU: an update's kernels, replayed without Python's or autograd's work."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from lightmeta import internals
from lightmeta.errors import first_line
from lightmeta.training.kernels import Block, Call, Kernel, Place, aten, pytree
from lightmeta.training.layout import replay_of

DispatchMode: Any = internals.dispatch_mode()

# These take only a shape from their arguments.
_BLANK = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FILLED = {
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
    *(aten.full, aten.full_like, aten.new_full),
}


class Recording(DispatchMode):
    """Notes every kernel that runs inside it, backward passes included, so that ``replay`` can repeat them.

    Tensors that existed before are read and written where they are. New ones get memory that the recording
    owns, so a replay allocates next to nothing, and views cost nothing at all.

    Attributes:
        failure: Why it cannot be replayed. The work inside runs to its end all the same.
        calls: What a replay does.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failure: str | None = None
        self.calls: list[Call] = []
        self._kernels: list[Kernel] = []
        self._blocks: weakref.WeakKeyDictionary[UntypedStorage, Block] = weakref.WeakKeyDictionary()
        self._changed: set[UntypedStorage] = set()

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
            self._blocks[tensor.untyped_storage()] = Block(0, is_own=True)
        if operator.overloadpacket in _FILLED and created and result.numel():
            self._add(aten.fill_.Scalar, (result, result[(0,) * result.ndim].item()), [result])
        elif border := _border_around(operator, args, result):
            value, inside, source = border
            if inside.numel() < result.numel():
                self._add(aten.fill_.Scalar, (result, value), [result])
            self._add(aten.copy_.default, (inside, source), [inside])
        elif operator.overloadpacket not in _BLANK and (writes := created + _changed(operator, args, kwargs)):
            results = result if created else None
            self._add(operator, args, writes, kwargs, results, has_effect=_has_effect(operator))

    def _add(
        self,
        operator: Any,
        args: Any,
        writes: Sequence[Tensor],
        kwargs: Any = None,
        results: Any = None,
        *,
        has_effect: bool = False,
    ) -> None:
        args, kwargs, results = pytree.tree_map_only(Tensor, self._place, (args, kwargs or {}, results))
        blocks = list(dict.fromkeys(self._place(tensor).block for tensor in writes))
        self._changed.update(block.storage for block in blocks if block.storage is not None)
        self._kernels.append(Kernel(operator, args, blocks, kwargs, results, has_effect))

    def _place(self, tensor: Tensor) -> Place:
        storage = tensor.untyped_storage()
        block = self._blocks.setdefault(storage, Block(0, is_own=False, storage=storage))
        block.size = max(block.size, storage.nbytes())
        return Place(block, tensor.dtype, (int(tensor.storage_offset()), tensor.shape, tensor.stride()))

    def finish(self, *results: Tensor) -> list[Tensor]:
        """Prepare the replays. Returns what stands for ``results`` in them."""
        places = [self._place(result) for result in results]
        self.calls = replay_of(self._kernels, [place.block for place in places])
        self._kernels.clear()
        self._blocks.clear()
        return [place.tensor() for place in places]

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
        self.aside(partial(self._add, action, (values,), [values], has_effect=True))

    def replay(self) -> None:
        # Autocast's conversions are among the recorded kernels.
        with internals.bare_kernels():
            for call in self.calls:
                call()

    def snapshot(self) -> Callable[[], None]:
        """A function that takes back whatever replays do from now on."""
        copies, stream = [(each, each.clone()) for each in self._changed], torch.get_rng_state()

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
        if recording:
            recording.finish(weight)
        for _ in range(2):
            recording.replay() if recording else update()
        return weight.detach()

    if not torch.equal(trained(replays=True), trained(replays=False)):
        raise RuntimeError("a replay differs from the update that it recorded")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _changed(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    arguments = internals.schema(operator).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return _tensors(
        [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    )


def _has_effect(operator: Any) -> bool:
    # A batch norm moves its statistics without declaring that, and another library's kernel may do anything.
    is_unknown = operator.namespace != "aten" or "batch_norm" in operator.name()
    return is_unknown or torch.Tag.nondeterministic_seeded in operator.tags


def _border_around(operator: Any, args: Any, result: Any) -> tuple[float, Tensor, Tensor] | None:
    """For a kernel that only frames a tensor: the frame's value, its inside, and what goes there."""
    if operator is aten.slice_backward.default:
        return 0, aten.slice(result, *args[2:]), args[0]
    if operator is aten.select_backward.default:
        return 0, result.select(*args[2:]), args[0]
    if operator is not aten.constant_pad_nd.default or not result.numel():
        return None
    inside, source = result, args[0]
    for axis, before, after in zip(
        range(-1, -1 - result.ndim, -1), args[1][::2], args[1][1::2], strict=False
    ):
        length = source.shape[axis] + min(before, 0) + min(after, 0)
        inside, source = (
            inside.narrow(axis, max(before, 0), length),
            source.narrow(axis, max(-before, 0), length),
        )
    return args[2] if len(args) > 2 else 0, inside, source


def _require_replayable(operator: Any, args: Any) -> None:
    """Refuse what a CUDA graph does: reads on the host, its constants, and shapes that depend on values."""
    if operator.overloadpacket is aten.index:
        refused = any(index.dtype == torch.bool for index in _tensors(args[1]))
    else:
        by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        refused = bool(by_values) or operator.overloadpacket is aten.lift_fresh
    if refused:
        raise RuntimeError(f"{operator} cannot be captured")
