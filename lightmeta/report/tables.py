"""The report's table: its numbers, and their forms for a spreadsheet, for Markdown and for LaTeX."""

import re
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from lightmeta.report.runs import Group
from lightmeta.report.statistics import estimate, interquartile_mean
from lightmeta.storage.files import as_text, write_rows
from lightmeta.wording import with_minus, writer

Row = dict[str, Any]
Cells = list[list[str]]
ESTIMATES = {
    "mean": "Mean",
    "baseline": "Baseline",
    "iqm": "Interquartile mean",
    "last_episode": "Last episode",
    "validation": "Validation",
    "success": "Success",
}
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "−": "$-$",
    "–": "--",
}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


def table_row(group: Group) -> dict[str, Any]:
    """The test results of a group's finished runs, and their last validation. Unknowns are ``None``."""
    results = [run.result for run in group.runs if run.result]
    row: dict[str, Any] = {"name": group.label, "problem": group.problem, "runs": len(group.runs)}
    row["finished"] = len(results)
    for key in ("env_steps", "seconds"):
        row[key] = round(np.mean([result[key] for result in results])) if results else None
    scores = [run.task_scores for run in group.finished]
    if len(set(map(len, scores))) > 1:
        scores = [each.mean(keepdims=True) for each in scores]
    columns: dict[str, tuple[list, Any]] = {
        "mean": (scores, np.mean),
        "iqm": (scores, interquartile_mean),
        "last_episode": ([each[-1] for result in results if (each := result["returns_by_episode"])], np.mean),
        "validation": ([run.curve[-1, 1] for run in group.finished or group.runs if len(run.curve)], np.mean),
        "success": (
            [rate for result in results if (rate := result.get("success_rate")) is not None],
            np.mean,
        ),
    }
    baselines = [sum(own) for result in results if (own := result.get("references", {}).get("baseline"))]
    # It is the same for every seed.
    columns["baseline"] = baselines[:1], np.mean
    for name, (values, statistic) in columns.items():
        found: Any = estimate(np.array(values), statistic) if values else [np.nan] * 3
        for suffix, number in zip(["", "_low", "_high"], found, strict=True):
            row[name + suffix] = None if np.isnan(number) else float(f"{number:.6g}")
    for standing in group.standings:
        row |= {f"cost.{standing.name}.{key}": value for key, value in standing.to_dict().items()}
    return row


def broken_limits(row: Row) -> str:
    """What must follow a row's return, since that was earned by breaking a limit."""
    names = [key[5:-5] for key, kept in row.items() if re.fullmatch(r"cost\..*\.kept", key) and not kept]
    return f", broke {' and '.join(names)}" if names else ""


def known_estimates(rows: Sequence[Row]) -> dict[str, str]:
    """The key and the heading of each estimate that any of ``rows`` has."""
    return {key: heading for key, heading in ESTIMATES.items() if any(row[key] is not None for row in rows)}


def with_interval(row: Row, key: str) -> str:
    if row[key] is None:
        return "–"
    mean, low, high = (row[key + suffix] for suffix in ("", "_low", "_high"))
    written = writer([mean, low, high], decimals=2)
    return with_minus(written(mean) + ("" if low is None else f" ({written(low)} to {written(high)})"))


def result_cells(rows: Sequence[Row]) -> Cells:
    """The headings, and then each row's text. Its first two cells are words, and the rest numbers."""
    estimates = known_estimates(rows)
    cells = [["Name", "Problem", "Seeds", "Env steps", *estimates.values()]]
    for row in rows:
        steps = "–" if row["env_steps"] is None else f"{row['env_steps']:,}"
        numbers = [with_interval(row, key) + broken_limits(row) * (key == "mean") for key in estimates]
        cells.append([row["name"], row["problem"], str(row["finished"]), steps, *numbers])
    return cells


def write_csv(file: IO[str], rows: Sequence[Row]) -> None:
    write_rows(file, [{name: as_text(value) for name, value in row.items()} for row in rows])


def write_markdown(file: IO[str], cells: Cells, words: int) -> None:
    """The first so many columns hold ``words``, and the rest numbers."""

    def escaped(cell: str) -> str:
        cell = " ".join(cell.split())
        return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", cell.replace("&", "&amp;").replace("<", "&lt;"))

    headings, *lines = ([*map(escaped, line)] for line in cells)
    for line in [headings, ["---"] * words + ["---:"] * (len(headings) - words), *lines]:
        file.write(f"| {' | '.join(line)} |\n")


def write_latex(file: IO[str], cells: Cells, words: int) -> None:
    """A tabular that needs no package."""
    headings, *lines = (
        " & ".join(" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in line) + r" \\"
        for line in cells
    )
    columns = "l" * words + "r" * (len(cells[0]) - words)
    parts = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\hline",
        headings,
        r"\hline",
        *lines,
        r"\hline",
        r"\end{tabular}",
    ]
    file.write("\n".join(parts) + "\n")
