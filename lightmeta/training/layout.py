"""From an update's kernels to its replay: which of them to repeat, and in what memory."""

from collections import Counter
from collections.abc import Sequence

from torch import UntypedStorage

from lightmeta import internals
from lightmeta.training.kernels import Block, Call, Kernel, Place, aten

# Each reads an element before it writes the same one, so its result can take an input's place.
_ELEMENTWISE = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.exp, aten.log, aten.relu, aten.tanh),
    *(aten.sigmoid, aten.threshold_backward, aten.tanh_backward, aten.sigmoid_backward, aten.clone),
}


def replay_of(kernels: Sequence[Kernel], wanted: Sequence[Block]) -> list[Call]:
    """Calls with the effects of ``kernels``, after which the ``wanted`` blocks hold their values."""
    repeated = _without_constants(_needed(kernels, wanted))
    _share_memory(repeated, wanted)
    return [kernel.call() for kernel in repeated]


def _needed(kernels: Sequence[Kernel], wanted: Sequence[Block]) -> list[Kernel]:
    """Without those whose results nothing reads."""
    read, needed = set(wanted), []
    for kernel in reversed(kernels):
        if kernel.has_effect or any(block in read or not block.is_own for block in kernel.writes):
            read.update(kernel.blocks)
            needed.append(kernel)
    return needed[::-1]


def _without_constants(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Those that must be repeated. The others are run now, in memory that stays theirs."""
    writers, repeated = Counter(block for kernel in kernels for block in kernel.writes), []
    constant: set[Block] = set()
    for kernel in kernels:
        is_final = all(block.is_own and writers[block] == 1 for block in kernel.writes)
        if kernel.has_effect or not (is_final and constant >= set(kernel.blocks) - set(kernel.writes)):
            repeated.append(kernel)
            continue
        for block in kernel.writes:
            block.storage = UntypedStorage(block.size)
            constant.add(block)
        with internals.bare_kernels():
            kernel.call()()
    return repeated


def _share_memory(kernels: Sequence[Kernel], wanted: Sequence[Block]) -> None:
    """Give each block the memory that was last let go, which is still in the CPU's caches."""
    last_use = {
        block: kernel
        for kernel in kernels
        for block in kernel.blocks
        if block.storage is None and block not in wanted
    }
    spare: list[UntypedStorage] = []
    for kernel in kernels:
        ending = [block for block in kernel.blocks if last_use.get(block) is kernel]
        if overwritten := _overwritable(kernel, ending):
            kernel.results.block.storage = overwritten.storage
            ending.remove(overwritten)
        for block in (block for block in kernel.blocks if block.storage is None):
            fitting = (each for each in reversed(spare) if block.size <= each.nbytes() <= 2 * block.size)
            if (storage := next(fitting, None)) is not None:
                spare.remove(storage)
            block.storage = UntypedStorage(block.size) if storage is None else storage
        spare += [block.storage for block in ending if block.storage is not None]
    for block in (block for block in wanted if block.storage is None):
        block.storage = UntypedStorage(block.size)


def _overwritable(kernel: Kernel, ending: Sequence[Block]) -> Block | None:
    """An input that is not needed again, and lies just as the result will."""
    result = kernel.results
    if not (isinstance(result, Place) and kernel.operator.overloadpacket in _ELEMENTWISE):
        return None
    for block in (each for each in ending if each.size == result.block.size and each.storage is not None):
        views = {(place.dtype, place.layout) for place in kernel.inputs if place.block is block}
        if views == {(result.dtype, result.layout)}:
            return block
    return None
