"""``lightmeta report``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightmeta.errors import ConfigError
from lightmeta.runs.reporting import report
from lightmeta.storage.files import local_path


def make_parser() -> argparse.ArgumentParser:
    description = "Compare runs over their seeds, on one page. Its figures and its table are saved beside it."
    parser = argparse.ArgumentParser("lightmeta report", description=description, allow_abbrev=False)
    meaning = "Folders of runs or of tests, or folders above them. NAME=DIR chooses their name."
    parser.add_argument("folders", nargs="+", metavar="DIR", help=meaning)
    parser.add_argument("--out", default="report.html", help="The page; report.html by default.")
    return parser


def run(arguments: Sequence[str]) -> None:
    options = make_parser().parse_args(arguments)
    page = local_path(options.out, "--out")
    if page.suffix not in (".html", ".htm"):
        raise ConfigError(f"--out must name an .html file, but is {page}.")
    if page.stem in ("metrics", "tasks", "steps", "traces") and any(
        (page.parent / name).exists() for name in ("config.yaml", "result.json")
    ):
        raise ConfigError(f"--out {page} would overwrite that run's {page.stem}.csv. Choose another name.")
    report([_named(folder) for folder in options.folders], page)


def _named(argument: str) -> tuple[str | None, Path]:
    name, sign, folder = argument.partition("=")
    # A folder's own name may hold the sign.
    if sign and name and folder and not Path(argument).expanduser().exists():
        return name, Path(folder).expanduser()
    return None, Path(argument).expanduser()
