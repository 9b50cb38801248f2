"""``lightmeta benchmark``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightmeta.cli.arguments import read_study, study_parser
from lightmeta.runs.benchmarking import benchmark


def make_parser() -> argparse.ArgumentParser:
    description = (
        "Train each method on each env, and write one table and one page. The same command continues."
    )
    parser = study_parser("benchmark", description, "runs/benchmark", seeds="each pair")
    meaning = "Configs, as in pearl.yaml,mine.yaml. With a.yaml+b.yaml, the second changes the first."
    parser.add_argument("--methods", required=True, action="append", help=meaning)
    meaning = "Env names, or configs with a data block, as in Wind,arm.yaml; by default each method's own."
    parser.add_argument("--envs", action="append", help=meaning)
    return parser


def run(arguments: Sequence[str]) -> None:
    options, layers = read_study(make_parser(), arguments)
    envs = options.envs and _entries(options.envs)
    benchmark(*layers, methods=_entries(options.methods), envs=envs, out=options.out)


def _entries(lists: Sequence[str]) -> list[list[str]]:
    def split(text: str, sign: str) -> list[str]:
        # A file's own name may hold the sign.
        parts = [text] if Path(text).expanduser().is_file() else text.strip("[] ").split(sign)
        return [part.strip() for part in parts if part.strip()]

    return [split(entry, "+") for each in lists for entry in split(each, ",")]
