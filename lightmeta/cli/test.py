"""``lightmeta test``."""

from collections.abc import Sequence

from lightmeta.cli import add_trust_option
from lightmeta.cli.arguments import read_layers
from lightmeta.runs.configs.parsing import Parser, parse
from lightmeta.runs.testing import score_checkpoint, scoring_parser
from lightmeta.runs.trainers import prepare_process


def make_parser() -> Parser:
    add_trust_option(parser := scoring_parser())
    return parser


def run(arguments: Sequence[str]) -> None:
    prepare_process()
    layers = read_layers(arguments)
    if asked := [layer for layer in layers if layer.name in ("-h", "--help")]:
        parse(make_parser(), asked)
    score_checkpoint(layers, starts_own_ranks=True)
