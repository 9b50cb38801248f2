"""Running an update as a CUDA graph, from the same code that runs it eagerly."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")

# Eager runs that come first, so that optimizer state and library workspaces exist before the capture.
WARMUP_UPDATES = 3

_capturing: ContextVar["CapturedUpdate | None"] = ContextVar("capturing", default=None)


def outside_graph(action: Callable[[], object]) -> None:
    """Run ``action`` now or, during a capture, between two graphs at every replay."""
    if (capture := _capturing.get()) is None:
        action()
    else:
        capture.interrupt(action)


def is_capturing() -> bool:
    return _capturing.get() is not None


class CapturedUpdate(Generic[Result]):
    """Calls ``update`` eagerly a few times, and from then on replays its kernels.

    Collectives are never captured. At each one the graph ends and another begins in the same memory
    pool, so an update on several GPUs replays as graph, all-reduce, graph.
    """

    def __init__(self, update: Callable[[], Result], device: torch.device) -> None:
        self._update, self._device = update, device
        self._stream = torch.cuda.Stream(device)
        self._eager_runs = 0
        self._pieces: list[Callable[[], object]] = []

    def __call__(self) -> Result:
        """Make one update. Once it is captured, the next call overwrites the result's tensors."""
        if self._eager_runs < WARMUP_UPDATES:
            self._eager_runs += 1
            return self._on_side_stream(self._update)
        if not self._pieces:
            self._result = self._on_side_stream(self._capture)
        # Capturing executes nothing, so the call that captures replays too.
        for piece in self._pieces:
            piece()
        return self._result

    def _on_side_stream(self, work: Callable[[], Result]) -> Result:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize(self._device)
        return result

    def _capture(self) -> Result:
        self._pool = torch.cuda.graph_pool_handle()
        token = _capturing.set(self)
        self._begin()
        try:
            return self._update()
        except RuntimeError as error:
            error.add_note("This happened while capturing the update. Set capture=False to run it eagerly.")
            raise
        finally:
            _capturing.reset(token)
            self._end()

    def interrupt(self, action: Callable[[], object]) -> None:
        self._end()
        self._pieces.append(action)
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog thread makes CUDA calls of its own.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._pieces.append(self._graph.replay)
