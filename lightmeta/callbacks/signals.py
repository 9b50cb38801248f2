"""Requests to stop."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from lightmeta.errors import STOP_SIGNALS


class StopRequest:
    """While it is entered, a stop signal only sets ``number``. A second Ctrl-C interrupts at once.

    A handler can do no more: saving needs collectives, and another rank may be anywhere in its step.
    """

    number = 0

    def __enter__(self) -> Self:
        can_handle = threading.current_thread() is threading.main_thread()
        self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS if can_handle}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
