"""What the commands that make several runs of one config share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lightmeta.cli import add_trust_option
from lightmeta.cli.parsing import blaming
from lightmeta.cli.planning import JOBS, Plan
from lightmeta.cli.trainers import prepare_process
from lightmeta.errors import ConfigError
from lightmeta.storage.files import local_path


def command_parser(command: str, description: str) -> argparse.ArgumentParser:
    epilog = "It also takes the configs and the settings of `lightmeta fit`."
    parser = argparse.ArgumentParser(
        f"lightmeta {command}", description=description, epilog=epilog, allow_abbrev=False
    )
    parser.add_argument(
        "--out", help=f"The folder for the runs and the results; runs/NAME-{command} by default."
    )
    parser.add_argument("--jobs", type=int, help=JOBS)
    add_trust_option(parser)
    return parser


def read_command(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, list[str], Plan]:
    """The command's own options, with ``out`` as a path; the arguments for its runs; and their plan."""
    options, rest = parser.parse_known_args(arguments)
    prepare_process()
    plan = Plan([*rest, *[f"--jobs={options.jobs}"] * (options.jobs is not None)])
    default = plan.config.trainer.default_root_dir or Path("runs", f"{plan.name}-{parser.prog.split()[-1]}")
    options.out = local_path(options.out or default, "--out")
    if options.out.is_file() or (options.out / "checkpoints").exists():
        raise ConfigError(f"--out {options.out} is a file or a run's own folder. Name another.")
    return options, rest, plan


def build(plan: Plan) -> Any:
    """The plan's ``model`` and ``data``, to refuse a bad setting before any run starts. The env is closed."""
    # A process that has used a pool of threads cannot fork runs that use one.
    torch.set_num_threads(1)
    with blaming(plan.layers):
        built = plan.parser.instantiate(plan.config)
    built.data.teardown("fit")
    return built
