"""``lightmeta tune``."""

import argparse
from collections.abc import Sequence

from lightmeta.cli.arguments import read_study, study_parser
from lightmeta.runs.tuning import tune


def make_parser() -> argparse.ArgumentParser:
    description = "Search for settings on the validation tasks. The same command continues."
    parser = study_parser("tune", description, "runs/NAME-tune")
    parser.add_argument("--trials", type=int, default=20, help="The runs to try in all; 20 by default.")
    parser.add_argument(
        "--space", help="A YAML file of settings and their ranges, in place of the method's own."
    )
    return parser


def run(arguments: Sequence[str]) -> None:
    options, layers = read_study(make_parser(), arguments)
    tune(layers, options.out, options.trials, options.space)
