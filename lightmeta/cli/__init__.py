"""The ``lightmeta`` command. Help and listings answer before torch is imported."""

import argparse
import errno
import gc
import importlib
import io
import re
import sys
from collections.abc import Sequence
from types import ModuleType

import lightmeta
from lightmeta.errors import ConfigError, Interrupted, LightmetaError
from lightmeta.storage.trust import trusting

__all__ = ["main"]

COMMANDS = {
    "fit": "train a method, or continue its run",
    "test": "score a checkpoint on test tasks",
    "compare": "train with memory, without, and told the task, and say whether adapting paid",
    "benchmark": "train methods on envs over seeds, and write one table and one page",
    "tune": "search for settings on the validation tasks",
    "identify": "estimate the simulator's parameters from each log of a real machine",
    "check-env": "describe a task family, and look for faults in it",
    "collect": "train an agent for each task, and write a dataset of all that they did",
    "report": "compare runs on one page, with figures and a table",
    "export": "write an agent as an ONNX model",
    "list": "show the shipped configs, methods and task families",
}

# Faults of the disk or of a path, for which a traceback would add nothing.
FILE_ERRORS = (
    *(errno.ENOSPC, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM),
    *(errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST),
)

EXAMPLES = """\
examples:
  lightmeta fit --config pearl.yaml
  lightmeta fit --config pearl.yaml --trainer.devices=2 --seed_everything=1
  lightmeta compare --config default.yaml --data.env=Wind --total_steps=3e5 --out wind
  lightmeta benchmark --methods=pearl.yaml,rl2.yaml --envs=PointRobot,Wind --total_steps=3e5 --out grid
  lightmeta test --ckpt_path runs/pearl/seed-0/checkpoints/last.ckpt
  lightmeta report runs --out report.html

`lightmeta COMMAND --help` lists a command's options."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. The exit status is 2 for bad settings, 1 for other errors, and 128 + n for signal n."""
    owns_process = arguments is None
    # Not list(...): once that command's module is imported, it has that name here.
    arguments = [*(sys.argv[1:] if arguments is None else arguments)]
    # Redirected output on Windows is not Unicode, and the help has Greek letters.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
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
    # Any command can open a checkpoint, as data.clusters does. No config can grant trust.
    shared = argparse.ArgumentParser(f"lightmeta {command}", add_help=False, allow_abbrev=False)
    add_trust_option(shared)
    options, rest = shared.parse_known_args(arguments[1:])
    try:
        load = _import_for_good if owns_process else importlib.import_module
        with trusting(re.findall(r"[^,\s]+", ",".join(options.trust or []))):
            load(f"lightmeta.cli.{command.replace('-', '_')}").run(rest)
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


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    meaning = "The modules that a checkpoint from someone else may import, as in my_envs,mine."
    parser.add_argument("--trust", action="append", metavar="MODULES", help=meaning)


def _import_for_good(module: str) -> ModuleType:
    """Imports leave a million objects that never die. Searching them for garbage is a third of start-up."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
