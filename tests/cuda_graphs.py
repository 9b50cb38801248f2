"""A CUDA graph's rules, enforced on the CPU.

A graph records kernels with the addresses of their tensors. Capturing changes nothing, and a replay runs
no Python.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightmeta.training import updater
from lightmeta.training.capture import GraphedUpdate

# Reads on the host, constants sent from it, and results whose shape depends on values.
FORBIDDEN = (
    "_local_scalar_dense",
    "lift_fresh",
    "nonzero",
    "masked_select",
    "unique",
    "equal",
    "repeat_interleave",
)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class RecordingGraph(TorchDispatchMode):
    replays = 0

    def capture_begin(self, **_):
        self.calls, self.undo, self.random_state = [], [], torch.get_rng_state()
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if any(word in name for word in FORBIDDEN):
            raise RuntimeError(f"{name} cannot be captured")
        if name.startswith("index") and any(index.dtype == torch.bool for index in tensors(args[1])):
            raise RuntimeError("a Boolean index cannot be captured")
        given = (
            dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        )
        written = [
            given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        reshapes = torch.Tag.inplace_view in operator.tags
        if not reshapes:
            self.undo += [(tensor.data, tensor.clone()) for tensor in tensors(written)]
        result = operator(*args, **kwargs)
        if not (operator.is_view or reshapes or operator.namespace == "profiler"):
            # Aliases keep today's memory and shape, whatever Python does to the tensor objects later.
            call = tree_map_only(
                torch.Tensor, lambda tensor: tensor.data, (args, kwargs, () if written else result)
            )
            self.calls.append((operator, *call))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, before in reversed(self.undo):
            tensor.copy_(before)
        torch.set_rng_state(self.random_state)

    @torch.no_grad()
    def replay(self):
        RecordingGraph.replays += 1
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.calls:
                for place, value in zip(tensors(result), tensors(operator(*args, **kwargs)), strict=False):
                    place.copy_(value)


def capture_on_cpu(patch):
    """Make methods capture their updates, with ``patch(owner, name, value)``."""
    patch(torch.cuda, "CUDAGraph", RecordingGraph)
    patch(torch.cuda, "stream", contextlib.nullcontext)
    for name in ("Stream", "synchronize", "graph_pool_handle"):
        patch(torch.cuda, name, lambda *_: None)
    patch(updater, "captured", GraphedUpdate)
