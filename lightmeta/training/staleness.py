"""What a capture freezes. Once any of it changes, the capture is out of date."""

import dataclasses
import inspect
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Collection, Iterable
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightmeta import internals
from lightmeta.spec import Spec

_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
_TABLES = frozenset({dict, OrderedDict, set})
_SEQUENCES, _ARRAYS = (list, tuple, set, frozenset), (np.ndarray, np.generic)
# A method's own records, which change all the time and which no update reads.
_RECORDS = frozenset({"scores", "losses", "_evaluation", "_hook_calls", "_current_fx_name"})
# Described elsewhere: a module's children, and the settings that its constructor has already read.
_CHILDREN = frozenset({"_modules", "_resolved", "_stored"})
_NOT_SETTINGS = frozenset({"params", "peak_lr", "decay_share"})
# Bounds the search in containers that hold themselves.
_DEPTH = 6


class _Same:
    """Equal only for the same object, which it keeps alive so that no other can take its address."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def frozen_settings(model: nn.Module, stores: Iterable[object] = ()) -> list[object]:
    """The modules with their modes and hooks, the values of their settings, and where their tensors lie."""
    found: list[object] = [_Same(hook) for hook in internals.global_hooks()]
    # By their places, since an agent is made anew around the same weights.
    places = {module: place for place, module in enumerate(model.modules())}
    for module in places:
        if isinstance(module, Metric):
            found.append(_Same(module))
        else:
            table, skipped = vars(module), _RECORDS | _CHILDREN if module is model else _CHILDREN
            found += [type(module), [(name, places.get(child)) for name, child in table["_modules"].items()]]
            _describe([table[name] for name in table if name not in skipped], found)
    for store in stores:
        # Its public values are the sizes of what it hands out. Its private counters are read on the host.
        table = getattr(store, "__dict__", {})
        _describe([value for name, value in table.items() if name[0] != "_" or _holds_tensors(value)], found)
    return found


def frozen_groups(optimizers: Iterable[Optimizer]) -> list[object]:
    """The optimizers' weights and settings."""
    found: list[object] = []
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        found += map(id, group["params"])
        _describe([value for name, value in group.items() if name not in _NOT_SETTINGS], found)
    return found


def frozen_state(optimizers: Iterable[Optimizer]) -> list[object]:
    """The optimizers' hooks, and where their moments lie."""
    found: list[object] = []
    for optimizer in optimizers:
        _describe([optimizer, *internals.optimizer_hooks(optimizer)], found)
        _describe([value for state in optimizer.state.values() for value in state.values()], found)
    return found


def _holds_tensors(value: object) -> bool:
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return isinstance(next(iter(parts), None), Tensor)


def _describe(values: Collection[Any], found: list[object], depth: int = _DEPTH) -> None:
    # This runs in every training step, so the commonest values come first: a module's empty tables.
    for value in values:
        if (kind := type(value)) in _TABLES and not value:
            continue
        if kind in _PLAIN:
            found.append(value)
        elif isinstance(value, dict) and depth:
            found.append(tuple(map(hash, value)))
            _describe(value.values(), found, depth - 1)
        elif isinstance(value, Tensor):
            found.append((value.data_ptr(), value.shape, value.stride(), value.dtype))
            if value.requires_grad and value.is_leaf:
                gradient = None if value.grad is None else value.grad.data_ptr()
                found += [id(value), gradient, *map(_Same, internals.weight_hooks(value))]
        elif isinstance(value, nn.Module):
            found.append(id(value))
        elif kind is MethodType:
            found += [_Same(value.__func__), _Same(value.__self__)]
        elif isinstance(value, _SEQUENCES) and depth:
            found.append(len(value))
            _describe(value, found, depth - 1)
        elif isinstance(value, _ARRAYS):
            found.append((value.shape, value.tobytes()))
        elif depth and _holds_settings(value):
            _describe(getattr(value, "__dict__", {}).values(), found, depth - 1)
        else:
            found.append(_Same(value))


def _holds_settings(value: object) -> bool:
    if isinstance(value, Spec):
        return False
    return isinstance(value, SimpleNamespace | Namespace) or dataclasses.is_dataclass(type(value))


def is_library_code(
    model: nn.Module, optimizers: Iterable[Optimizer] = (), stores: Iterable[object] = ()
) -> bool:
    """Whether all is of our classes or torch's, with no hook and no replaced function."""
    return (
        all(map(_is_unchanged, model.modules()))
        and not any(map(internals.weight_hooks, model.parameters()))
        and all(_is_ours(each) and not internals.optimizer_hooks(each) for each in optimizers)
        and all(map(_is_ours, stores))
        and not internals.global_hooks()
    )


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("lightmeta", "torch")


def _is_unchanged(module: nn.Module) -> bool:
    # torchmetrics wraps a metric's functions in this way.
    replaced = not isinstance(module, Metric) and any(
        inspect.isfunction(getattr(type(module), name, None)) for name in vars(module)
    )
    return _is_ours(module) and not (replaced or internals.module_hooks(module))
