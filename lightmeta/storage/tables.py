"""Reading a run's CSV files, which may have been through an editor or a spreadsheet."""

import csv
from collections.abc import Container
from pathlib import Path
from typing import Any

from lightmeta.errors import ConfigError


def read_rows(path: Path, *needed: str, numbers: Container[str] = ()) -> list[dict[str, Any]]:
    """Its rows without the empty ones, as text by the names of the columns.

    Args:
        *needed: The columns that hold a number in every row. These become floats.
        numbers: Others that do so, where they are not empty.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            lines = [
                (reader.line_num, [*map(str.strip, cells)]) for cells in reader if "".join(cells).strip()
            ]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ConfigError(f"{path} cannot be read ({error}). Save it as CSV UTF-8.") from None
    header = lines[0][1] if lines else needed
    if missing := [name for name in needed if name not in header]:
        raise ConfigError(
            f"{path} has no column {missing[0]}, and begins with {','.join(header)!r:.50}. Its first line "
            "must name the columns as lightmeta did, with commas between them."
        )
    rows = []
    for line, cells in lines[1:]:
        if any(cells[len(header) :]):
            raise ConfigError(f"{path}, line {line}: it has more cells than names, as with decimal commas.")
        row: dict[str, Any] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        for name in (name for name in header if name in needed or (name in numbers and row[name])):
            try:
                row[name] = float(row[name])
            except ValueError:
                raise ConfigError(
                    f"{path}, line {line}: {name} is {row[name]!r:.30}, not a number."
                ) from None
        rows.append(row)
    return rows
