"""Replaying an update's kernels, from the same code that runs it eagerly."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightmeta.training.recording import Recording

# The names of an update's metrics, and their values.
Result = tuple[tuple[str, ...], Tensor]
Update = Callable[[], Result]
Action = Callable[[Tensor], object]

# Eager runs that come first, so that optimizer state and library workspaces exist before the capture.
WARMUP_UPDATES = 3

_interrupt: ContextVar[Callable[[Action, Tensor], None] | None] = ContextVar("interrupt", default=None)


def captured(update: Update, device: torch.device) -> Update:
    """Calls ``update`` a few times, and then replays its kernels. Each call overwrites the last result."""
    return GraphedUpdate(update, device) if device.type == "cuda" else RecordedUpdate(update)


def outside_graph(action: Action, values: Tensor) -> None:
    """Call ``action(values)`` now or, during a capture, at this point of every replay."""
    if (interrupt := _interrupt.get()) is None:
        action(values)
    else:
        interrupt(action, values)


def is_unchanged_library_code(module: nn.Module) -> bool:
    """Whether ``module`` is of our classes or torch's, with no hook and no replaced function."""
    ours = type(module).__module__.partition(".")[0] in ("lightmeta", "torch")
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    # torchmetrics wraps a metric's functions in this way.
    replaced = not isinstance(module, Metric) and any(
        inspect.isfunction(getattr(type(module), name, None)) for name in vars(module)
    )
    return ours and not (hooked or replaced)


def frozen_settings(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[object]:
    """The plain values that a capture of ``model`` freezes. Once they change, it is out of date."""
    tables = [*map(vars, model.modules()), *(group for each in optimizers for group in each.param_groups)]
    plain = (int, float, str)
    values: list[object] = [value for table in tables for value in table.values() if isinstance(value, plain)]
    return values + [parameter.requires_grad for parameter in model.parameters()]


def is_capturing() -> bool:
    return _interrupt.get() is not None


@contextmanager
def _capturing(interrupt: Callable[[Action, Tensor], None]) -> Iterator[None]:
    token = _interrupt.set(interrupt)
    try:
        yield
    except RuntimeError as error:
        error.add_note("This happened while capturing the update. Set capture=False to run it eagerly.")
        raise
    finally:
        _interrupt.reset(token)


class RecordedUpdate:
    """An update on a CPU. Its replays run the same kernels, and so give the same bits."""

    def __init__(self, update: Update) -> None:
        self._update, self._eager_runs = update, 0
        self._recording: Recording | None = None
        self._result: Result

    def __call__(self) -> Result:
        if self._recording is not None:
            self._recording.replay()
            return self._result
        if self._eager_runs < WARMUP_UPDATES:
            self._eager_runs += 1
            return self._update()
        recording = Recording()
        with _capturing(recording.interrupt), recording:
            names, values = self._update()
        self._recording, self._result = recording, (names, recording.twin(values))
        return names, values


class GraphedUpdate:
    """An update as CUDA graphs.

    Collectives are never captured. At each one the graph ends and another begins in the same memory
    pool, so an update on several GPUs replays as graph, all-reduce, graph.
    """

    def __init__(self, update: Update, device: torch.device) -> None:
        self._update, self._device = update, device
        self._stream = torch.cuda.Stream(device)
        self._eager_runs = 0
        self._pieces: list[Callable[[], object]] = []

    def __call__(self) -> Result:
        if self._eager_runs < WARMUP_UPDATES:
            self._eager_runs += 1
            return self._on_side_stream(self._update)
        if not self._pieces:
            self._result = self._on_side_stream(self._capture)
        # Capturing executes nothing, so the call that captures replays too.
        for piece in self._pieces:
            piece()
        return self._result

    def _on_side_stream(self, work: Update) -> Result:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize(self._device)
        return result

    def _capture(self) -> Result:
        self._pool = torch.cuda.graph_pool_handle()
        self._begin()
        try:
            with _capturing(self._interrupt):
                return self._update()
        finally:
            self._end()

    def _interrupt(self, action: Action, values: Tensor) -> None:
        self._end()
        self._pieces.append(partial(action, values))
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog thread makes CUDA calls of its own.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._pieces.append(self._graph.replay)
