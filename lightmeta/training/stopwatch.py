"""Where a run's time goes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, get_args

Phase = Literal["collecting", "updating", "evaluating", "saving", "other"]


class Stopwatch:
    """While it runs, books every second to exactly one phase: the innermost open one, or ``other``."""

    def __init__(self, seconds: Mapping[str, float] | None = None) -> None:
        self._seconds = dict(seconds or dict.fromkeys(get_args(Phase), 0.0))
        self._phase: Phase = "other"
        self._booked_until: float | None = None

    def start(self) -> None:
        self._booked_until = time.perf_counter()

    def stop(self) -> None:
        self._book()
        self._booked_until = None

    def read(self) -> dict[str, float]:
        """The seconds of each phase so far."""
        self._book()
        return dict(self._seconds)

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        self._book()
        outer, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._book()
            self._phase = outer

    def _book(self) -> None:
        if self._booked_until is not None:
            now = time.perf_counter()
            self._seconds[self._phase] += now - self._booked_until
            self._booked_until = now
