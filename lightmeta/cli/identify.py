"""``lightmeta identify``."""

from collections.abc import Sequence

from lightmeta.cli import add_trust_option
from lightmeta.cli.arguments import read_layers
from lightmeta.runs.configs.parsing import Parser, parse
from lightmeta.runs.identifying import identify, identifying_parser


def make_parser() -> Parser:
    add_trust_option(parser := identifying_parser())
    return parser


def run(arguments: Sequence[str]) -> None:
    layers = read_layers(arguments)
    if asked := [layer for layer in layers if layer.name in ("-h", "--help")]:
        parse(make_parser(), asked)
    identify(*layers)
