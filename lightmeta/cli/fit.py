"""``lightmeta fit``."""

from collections.abc import Sequence

from lightmeta.cli.arguments import read_layers
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.fitting import fit_seeds
from lightmeta.runs.trainers import prepare_process
from lightmeta.runs.training import train


def run(arguments: Sequence[str]) -> None:
    prepare_process()
    plan = Plan(read_layers(arguments))
    (fit_seeds if plan.config.seeds else train)(plan)
