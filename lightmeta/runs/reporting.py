"""From run folders to their report."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightmeta.report.finding import find_runs
from lightmeta.report.page import write_report
from lightmeta.report.runs import Group, group_runs, read_run
from lightmeta.report.tables import table_row, with_interval
from lightmeta.runs.configs.files import read_config


def group_in(label: str, folders: Sequence[Path], env: str | None = None) -> Group:
    """The seeds in ``folders``. One that failed before it saved anything counts as unfinished."""
    configs = {each: read_config(each / "config.yaml") for each in folders if (each / "config.yaml").exists()}
    like = next(iter(configs.values()), {}) | {"seed_everything": None}
    return Group(label, [read_run(folder, configs.get(folder, like)) for folder in folders], env)


def print_grid(cells: Sequence[Sequence[str]]) -> None:
    table = Table(title="Test return per trial (95% interval)", title_justify="left", box=box.SIMPLE_HEAD)
    for place, heading in enumerate(cells[0]):
        table.add_column(Text(heading), justify="right" if place else "left", overflow="fold")
    for line in cells[1:]:
        table.add_row(*map(Text, line))
    Console(highlight=False).print(table)


def print_limits(groups: Sequence[Group]) -> None:
    """How each of ``groups`` kept its limits, the broken ones first."""
    pairs = [(group, standing) for group in groups for standing in group.standings]
    for group, standing in sorted(pairs, key=lambda pair: not pair[1].broken):
        print(f"{group.label}: {standing.sentence()}")


def report(folders: Sequence[tuple[str | None, Path]], page: Path) -> None:
    """Write ``page`` for all that lies in or below ``folders``, each with the name chosen for it, if any."""
    runs, left_out = find_runs(folders, read_config)
    for note in left_out:
        print(f"Left out: {note}")
    groups = group_runs(runs)
    print_limits(groups)
    for group in groups:
        print(f"{group.label}: {len(group.finished)} of {len(group.runs)} runs finished" + _mean_of(group))
    print("Wrote", ", ".join(map(str, write_report(groups, page, left_out))))


def _mean_of(group: Group) -> str:
    row = table_row(group)
    return "" if row["mean"] is None else f", test {group.runs[0].measure} {with_interval(row, 'mean')}"
