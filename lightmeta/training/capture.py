"""Replaying an update's kernels, from the same code that runs it eagerly."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from lightmeta import internals
from lightmeta.errors import TrainingError, first_line

# The names of an update's metrics, and their values.
Result = tuple[tuple[str, ...], Tensor]
Update = Callable[[], Result]
Action = Callable[[Tensor], object]
# Given this rank's reason for not capturing, if it has one, gives that of any rank.
Agreement = Callable[[str | None], str | None]
Value = TypeVar("Value")

# Eager runs that come first, so that optimizer state and library workspaces exist before the capture.
WARMUP_UPDATES = 3


class _Capture(Protocol):
    def interrupt(self, action: Action, values: Tensor) -> None: ...
    def aside(self, work: Callable[[], Value]) -> Value | None: ...
    def give_up(self, reason: str) -> None: ...


_capture: ContextVar[_Capture | None] = ContextVar("capture", default=None)


def is_capturing() -> bool:
    return _capture.get() is not None


def outside_graph(action: Action, values: Tensor) -> None:
    """Call ``action(values)`` now or, during a capture, at this point of every replay."""
    if (capture := _capture.get()) is None:
        action(values)
    else:
        capture.interrupt(action, values)


def aside(work: Callable[[], Value]) -> Value | None:
    """Do ``work`` now and in no replay. A capture that executes nothing gives ``None`` instead."""
    return work() if (capture := _capture.get()) is None else capture.aside(work)


def prevent_capture(reason: str) -> None:
    """Make the update that is being captured, if there is one, run eagerly."""
    if not torch.compiler.is_compiling() and (capture := _capture.get()) is not None:
        capture.give_up(reason)


@contextmanager
def _capturing(capture: _Capture) -> Iterator[None]:
    token = _capture.set(capture)
    try:
        yield
    finally:
        _capture.reset(token)


class CapturedUpdate:
    """Calls ``update`` a few times, and then replays its kernels. Each call overwrites the last result.

    Every call makes exactly one update, also one in which the capture fails.

    Attributes:
        failure: Why it cannot be captured. Every rank learns that in the same call.
        replays: Whether the update's Python has run for the last time.
    """

    def __init__(self, update: Update, weights: Sequence[Tensor], agree: Agreement) -> None:
        self._update, self._weights, self._agree = update, weights, agree
        self.eager_runs = 0
        self.failure: str | None = None
        self.replays = False

    def __call__(self) -> Result:
        if self.replays:
            return self._replay()
        if self.eager_runs < WARMUP_UPDATES or self.failure:
            self.eager_runs += 1
            return self._warm_up()
        return self._capture()

    def _warm_up(self) -> Result:
        return self._update()

    def _capture(self) -> Result:
        raise NotImplementedError

    def _replay(self) -> Result:
        raise NotImplementedError


def captured(
    update: Update, weights: Sequence[Tensor], agree: Agreement, device: torch.device
) -> CapturedUpdate:
    if device.type == "cuda":
        return GraphedUpdate(update, weights, agree, device)
    return RecordedUpdate(update, weights, agree)


def repeated(step: Callable[[], object]) -> Callable[[], object]:
    """A gradient ``step`` on the CPU that is no method's update, replayed if it can be."""
    if recorder_fault():
        return step
    nothing = torch.zeros(0)
    return RecordedUpdate(lambda: (step(), ((), nothing))[1], [], lambda failure: failure)


def compiled(update: Callable[[], Value]) -> Callable[[], Value]:
    """``update``, compiled at its first call. The gradient step opts out, and so splits it in two."""
    fused = torch.compile(update, dynamic=False)

    def run() -> Value:
        try:
            return fused()
        except internals.compiler_failure() as error:
            cause = first_line(error.inner_exception)
            raise TrainingError(f"compile_losses is on, but compiling failed. {cause}") from error

    return run


@cache
def recorder_fault() -> str | None:
    """Why the CPU's recorder, which rests on torch's private names, is of no use with this torch."""
    try:
        from lightmeta.training.recording import check_against_eager

        check_against_eager()
    except Exception as error:
        return f"the recorder does not work with torch {torch.__version__} ({first_line(error)})"
    return None


class RecordedUpdate(CapturedUpdate):
    """An update on a CPU. Its replays run the same kernels, and so give the same bits."""

    _recording: Any = None

    def _capture(self) -> Result:
        return self._record() if self._recording is None else self._first_replay()

    def _record(self) -> Result:
        from lightmeta.training.recording import Recording

        recording = Recording()
        with _capturing(recording), recording:
            names, values = self._update()
        self.failure = self._agree(recording.failure)
        if not self.failure:
            self._recording, self._recorded = recording, (names, values)
        return names, values

    def _first_replay(self) -> Result:
        undo, failure = self._recording.snapshot(), None
        try:
            names, values = self._recorded
            self._result = names, self._recording.finish(values)[0]
            self._recording.replay()
        except Exception as error:
            failure = first_line(error)
        self.failure = self._agree(failure)
        if self.failure:
            undo()
            return self._update()
        self.replays = True
        return self._result

    def _replay(self) -> Result:
        self._recording.replay()
        return self._result


class GraphedUpdate(CapturedUpdate):
    """An update as CUDA graphs.

    Collectives are never captured. At each one the graph ends and another begins in the same memory
    pool, so an update on several GPUs replays as graph, all-reduce, graph.
    """

    def __init__(
        self, update: Update, weights: Sequence[Tensor], agree: Agreement, device: torch.device
    ) -> None:
        super().__init__(update, weights, agree)
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pieces: list[Callable[[], object]] = []

    def _warm_up(self) -> Result:
        return self._on_side_stream(self._update)

    def _capture(self) -> Result:
        gradients = [weight.grad for weight in self._weights]
        generators = [each for each in torch.cuda.default_generators if each.device == self._device]
        streams = [(each, each.clone_state()) for each in generators]
        # The memory of dropped graphs is released only outside a capture.
        torch.cuda.empty_cache()
        try:
            self._result = self._on_side_stream(self._capture_pieces)
        except Exception as error:
            self.give_up(first_line(error))
        self.failure = self._agree(self.failure)
        # Capturing executes nothing, so the update is still to be made.
        if not self.failure:
            self.replays = True
            return self._replay()
        self._pieces.clear()
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        # A capture that breaks off can leave the generator waiting for its end.
        for generator, state in streams:
            generator.graphsafe_set_state(state)
        return self._update()

    def _replay(self) -> Result:
        for piece in self._pieces:
            piece()
        return self._result

    def _on_side_stream(self, work: Update) -> Result:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize(self._device)
        return result

    def _capture_pieces(self) -> Result:
        self._pool = torch.cuda.graph_pool_handle()
        self._begin()
        try:
            with _capturing(self):
                result = self._update()
        except BaseException:
            # Ending a broken capture raises too, and would hide the cause.
            with suppress(RuntimeError):
                self._end()
            raise
        self._end()
        return result

    def interrupt(self, action: Action, values: Tensor) -> None:
        self._end()
        self._pieces.append(partial(action, values))
        self._begin()

    def aside(self, work: Callable[[], Value]) -> None:
        return None

    def give_up(self, reason: str) -> None:
        self.failure = self.failure or reason

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Thread-local, because NCCL's watchdog thread makes CUDA calls of its own.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._pieces.append(self._graph.replay)
