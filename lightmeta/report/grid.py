"""A benchmark's results: methods against envs."""

from collections.abc import Sequence

from lightmeta.report.tables import Row, broken_limits, with_interval


def grid_rows(rows: Sequence[Row]) -> list[Row]:
    """The report's ``rows`` as ``table.csv`` has them."""
    names = {"method": "name", "env": "problem", "seeds": "finished"}
    names |= {"mean": "mean", "low": "mean_low", "high": "mean_high"}
    return [{name: row[key] for name, key in names.items()} for row in rows]


def grid_cells(rows: Sequence[Row]) -> list[list[str]]:
    """The headings, and a line for each method. A cell says so if it has fewer seeds than were asked for."""
    methods, envs = (list(dict.fromkeys(row[key] for row in rows)) for key in ("name", "problem"))
    cells = {
        (row["name"], row["problem"]): with_interval(row, "mean")
        + broken_limits(row)
        + f", {row['finished']} of {row['runs']} seeds" * (row["finished"] < row["runs"])
        for row in rows
    }
    return [["Method", *envs], *([each, *(cells.get((each, env), "–") for env in envs)] for each in methods)]
