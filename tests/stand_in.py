"""A second device for machines that have none. Its values are real, and like CUDA it refuses mixed tensors.

Importing this changes torch for the whole process. It imitates no graphs, cuDNN, autocast or NCCL.
"""

from functools import cache, partial

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    """It draws from the host's random stream, and so has no state."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def synchronize(self, device=None):
        pass

    def get_rng_state(self, device=None):
        return torch.empty(0)

    def set_rng_state(self, state, device=None):
        pass


_setup_privateuseone_for_python_backend("standin", backend_module=Backend())
DEVICE, HOST = torch.device("standin", 0), torch.device("cpu")
# There is no thread for this device's backward passes, and constants must reach it by a copy.
torch.autograd.set_multithreading_enabled(False)
torch._C._set_only_lift_cpu_tensors(True)

COPIES = {aten.copy_, aten._foreach_copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class WrongDeviceError(RuntimeError):
    pass


class Remote(torch.Tensor):
    """A tensor on ``DEVICE``, whose values are the host's tensor ``held``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return execute(operator, *args, **kwargs or {})

    def __repr__(self):
        return f"Remote({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.held.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise WrongDeviceError("numpy() needs a tensor on the host")
        return self.held.numpy(force=True)


def unwrapped(value, on_host):
    if isinstance(value, Remote):
        return value.held
    if isinstance(value, torch.Tensor):
        on_host.append(value)
    elif isinstance(value, list | tuple):
        return [unwrapped(each, on_host) for each in value]
    return value


def wrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(wrapped, value))
    return Remote(value) if isinstance(value, torch.Tensor) else value


@cache
def written_arguments(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def require_one_device(operator, args, on_host, written):
    """CUDA takes from the host only what it is told to copy, indices, and single numbers to read."""
    if operator.overloadpacket in COPIES:
        return
    if operator.overloadpacket in INDEXING:
        on_host = [each for each in on_host if not any(each is index for index in args[1])]
    if any(each.ndim or any(each is target for target in written) for each in on_host):
        raise WrongDeviceError(f"{operator} got tensors on both {DEVICE} and {HOST}")


def execute(operator, /, *args, **kwargs):
    on_host = []
    plain_args = unwrapped(args, on_host)
    plain_kwargs = {name: unwrapped(value, on_host) for name, value in kwargs.items()}
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(operator)]
    if on_host:
        require_one_device(operator, args, on_host, written)
    if target := kwargs.get("device"):
        plain_kwargs["device"] = HOST
    result = operator(*plain_args, **plain_kwargs)
    if target == HOST or result is None:
        return result
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, wrapped(result))
    if not written:
        return wrapped(result)
    for tensor in written:
        if isinstance(tensor, Remote) and tensor.shape != tensor.held.shape:
            tensor.data = Remote(tensor.held)  # An `out` that the kernel has resized.
    return written[0] if len(written) == 1 else tuple(written)


# A factory has no tensor among its arguments, and so never reaches __torch_dispatch__.
KERNELS = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.m):
    KERNELS.impl(factory, partial(execute, factory), "PrivateUse1")
for factory in (aten.arange.default, aten.arange.start, aten.eye.default, aten.linspace.default):
    KERNELS.impl(factory, partial(execute, factory), "PrivateUse1")


def fused_gru_cell(inputs, state, *weights):
    """Off the host, ``torch.gru_cell`` asks for a kernel that only CUDA has."""
    input_weight, state_weight, input_bias, state_bias = weights
    driven = torch.nn.functional.linear(inputs, input_weight, input_bias).chunk(3, -1)
    recalled = torch.nn.functional.linear(state, state_weight, state_bias).chunk(3, -1)
    reset, keep = (driven[0] + recalled[0]).sigmoid(), (driven[1] + recalled[1]).sigmoid()
    return keep * state + (1 - keep) * (driven[2] + reset * recalled[2]).tanh()


class Generator(torch.Generator):
    def __new__(cls, device=HOST):
        return super().__new__(cls)


torch.gru_cell, torch.Generator = fused_gru_cell, Generator


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_settings():
    """The Trainer's arguments for running on ``DEVICE``."""
    strategy = SingleDeviceStrategy(DEVICE)
    return {"accelerator": Accelerator(), "strategy": strategy, "devices": 1, "inference_mode": False}
