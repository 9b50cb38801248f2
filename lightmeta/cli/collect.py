"""``lightmeta collect``."""

from collections.abc import Sequence

from lightmeta.cli.arguments import read_layers
from lightmeta.runs.collecting import collect


def run(arguments: Sequence[str]) -> None:
    collect(read_layers(arguments))
