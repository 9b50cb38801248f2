"""``lightmeta report``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightmeta.cli.config_files import read_config
from lightmeta.errors import ConfigError
from lightmeta.report.finding import find_runs
from lightmeta.report.page import write_report
from lightmeta.report.runs import Group, group_runs
from lightmeta.report.tables import table_row, with_interval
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


def report(folders: Sequence[tuple[str | None, Path]], page: Path) -> None:
    """Write ``page`` for all that lies in or below ``folders``, each with the name chosen for it, if any."""
    runs, left_out = find_runs(folders, read_config)
    for note in left_out:
        print(f"Left out: {note}")
    groups = group_runs(runs)
    for group in groups:
        print(f"{group.label}: {len(group.finished)} of {len(group.runs)} runs finished" + _mean_of(group))
    print("Wrote", ", ".join(map(str, write_report(groups, page, left_out))))


def _mean_of(group: Group) -> str:
    row = table_row(group)
    return "" if row["mean"] is None else f", test {group.runs[0].measure} {with_interval(row, 'mean')}"
