"""The ``lightmeta`` command. Help and listings answer before torch is imported."""

import argparse
import errno
import gc
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

import lightmeta
from lightmeta.errors import ConfigError, Interrupted, LightmetaError

__all__ = ["main"]

COMMANDS = {
    "fit": "train a method, or continue its run",
    "test": "score a checkpoint on test tasks",
    "check-env": "describe a task family, and look for faults in it",
    "collect": "train an agent for each task, and write a dataset of all that they did",
    "report": "compare runs on one page, with figures and a table",
    "export": "write an agent as an ONNX model",
    "list": "show the shipped configs, methods and task families",
}

# Faults of the disk or of a path, for which a traceback would add nothing.
FILE_ERRORS = (
    errno.ENOSPC,
    errno.EFBIG,
    errno.EROFS,
    errno.EACCES,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EEXIST,
)

EXAMPLES = """\
examples:
  lightmeta fit --config pearl.yaml
  lightmeta fit --config pearl.yaml --trainer.devices=2 --seed_everything=1
  lightmeta test --ckpt_path runs/pearl/seed-0/checkpoints/last.ckpt
  lightmeta report runs --out report.html

`lightmeta COMMAND --help` lists a command's options."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. The exit status is 2 for bad settings, 1 for other errors, and 128 + n for signal n."""
    owns_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="lightmeta",
        description="Meta-reinforcement learning on PyTorch Lightning and TorchRL.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lightmeta {lightmeta.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        load = _import_for_good if owns_process else importlib.import_module
        load(f"lightmeta.cli.{command.replace('-', '_')}").run(arguments[1:])
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal_number)
    except LightmetaError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except OSError as error:
        if error.errno not in FILE_ERRORS:
            raise
        print(f"error: {error.filename or 'A file'}: {error.strerror}.", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _import_for_good(module: str) -> ModuleType:
    """Imports leave a million objects that never die. Searching them for garbage is a third of start-up."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
