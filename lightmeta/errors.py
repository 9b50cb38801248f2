"""Errors whose message alone tells a user what to do. The command line prints them without a traceback."""

import signal

# These end a run with ``Interrupted``.
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")]


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


class LightmetaError(Exception):
    """Base of every error that lightmeta raises on purpose."""


class ConfigError(LightmetaError, ValueError):
    """A setting is missing, out of range, or does not fit the others."""


class CheckpointError(LightmetaError):
    """A checkpoint cannot be read, written or used."""


class TrainingError(LightmetaError, RuntimeError):
    """Training cannot go on."""


class Interrupted(LightmetaError):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int = 0) -> None:
        super().__init__(message)
        self.signal_number = signal_number
