"""``lightmeta report``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lightmeta.cli.config_files import read_config
from lightmeta.errors import ConfigError
from lightmeta.report.page import write_report
from lightmeta.report.runs import find_runs, group_runs
from lightmeta.storage.files import local_path


def make_parser() -> argparse.ArgumentParser:
    description = "Compare runs over their seeds. The figures are also saved as PDF, and the table as CSV."
    parser = argparse.ArgumentParser("lightmeta report", description=description, allow_abbrev=False)
    meaning = "Run folders, or folders above them."
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help=meaning)
    parser.add_argument("--out", default="report.html", help="The page; report.html by default.")
    return parser


def run(arguments: Sequence[str]) -> None:
    options = make_parser().parse_args(arguments)
    page = local_path(options.out, "--out")
    if page.suffix not in (".html", ".htm"):
        raise ConfigError(f"--out must name an .html file, but is {page}.")
    if page.stem in ("metrics", "tasks") and (page.parent / "config.yaml").exists():
        raise ConfigError(f"--out {page} would overwrite that run's {page.stem}.csv. Choose another name.")
    runs, left_out = find_runs([folder.expanduser() for folder in options.folders], read_config)
    for note in left_out:
        print(f"Left out: {note}")
    groups = group_runs(runs)
    for group in groups:
        print(f"{group.label}: {len(group.finished)} of {len(group.runs)} runs finished")
    print("Wrote", ", ".join(map(str, write_report(groups, page, left_out))))
