"""The command line as layers of settings."""

import argparse
from collections.abc import Sequence

from lightmeta.cli import add_trust_option
from lightmeta.errors import ConfigError
from lightmeta.runs.configs.layers import Flag, Layer, read_file
from lightmeta.runs.configs.planning import JOBS


def read_layers(arguments: Sequence[str]) -> list[Layer]:
    """Pair each option with its value, and read the config files."""
    flags: list[Flag] = []
    for argument in arguments:
        if argument.startswith("--") or argument in ("-c", "-h"):
            flags.append(Flag(*argument.split("=", 1)))
        elif flags and flags[-1].value is None:
            flags[-1].value = argument
        else:
            hint = f"--config {argument}" if argument.endswith(("yaml", "yml")) else "--key=value"
            raise ConfigError(f"{argument} belongs to no option. Write {hint}.")
    return [read_file(flag.value or "") if flag.key in ("-c", "--config") else flag for flag in flags]


def study_parser(command: str, description: str, folder: str, *, seeds: str = "") -> argparse.ArgumentParser:
    """For a command that makes several runs, by default in ``folder``."""
    epilog = "It also takes the configs and the settings of `lightmeta fit`."
    parser = argparse.ArgumentParser(
        f"lightmeta {command}", description=description, epilog=epilog, allow_abbrev=False
    )
    parser.add_argument("--out", help=f"The folder for the runs and the results; {folder} by default.")
    parser.add_argument("--jobs", help=JOBS)
    if seeds:
        parser.add_argument("--seeds", help=f"The seeds of {seeds}; 3 by default.")
    add_trust_option(parser)
    return parser


def read_study(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, list[Layer]]:
    """The command's own options, and the layers of its runs."""
    options, rest = parser.parse_known_args(arguments)
    counts = [Flag(f"--{key}", count) for key in ("jobs", "seeds") if (count := getattr(options, key, None))]
    return options, [*read_layers(rest), *counts]
