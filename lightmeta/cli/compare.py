"""``lightmeta compare``."""

import argparse
from collections.abc import Sequence

from lightmeta.cli.arguments import read_study, study_parser
from lightmeta.runs.comparing import compare


def make_parser() -> argparse.ArgumentParser:
    description = "Train one learner with memory, without, and told its task. The same command continues."
    return study_parser("compare", description, "runs/NAME-compare", seeds="each of the three")


def run(arguments: Sequence[str]) -> None:
    options, layers = read_study(make_parser(), arguments)
    compare(*layers, out=options.out)
