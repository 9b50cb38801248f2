"""The named columns of one CSV or Parquet file, as numbers."""

import csv
import io
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from lightmeta.errors import ConfigError

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
SEPARATORS = ",;\t|"
# The header is among so many first lines.
TITLE_LINES = 100
MISSING = pyarrow.csv.ConvertOptions().null_values
# Between tabs, such a number could as well have its thousands marked.
GROUPED = r"^-?[1-9]\d{0,2}(,\d{3})+$"
UNIT = re.compile(r"\s*[\[(]([^\[(]*)[\])]\s*$")


class Sheet:
    """The columns ``names`` of the file at ``path``, without its empty rows.

    A name also finds a heading that differs in case, in spaces around it, or by a unit in brackets.

    Attributes:
        rows: Each row's number in the file, as an editor counts.
        units: What stands in brackets after each name, if anything does.
    """

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self.names, self._separator = path, list(dict.fromkeys(names)), ","
        with self._reading():
            table, rows = self._read_parquet() if path.suffix.lower() == ".parquet" else self._read_text()
        # The first column shows a row that is there, and in which every reading is missing.
        filled = np.any([column.is_valid().to_numpy() for column in table.columns], 0)
        self._table, self.rows = table.filter(filled), rows[filled]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise ConfigError(f"{self.path} is not UTF-8 text. Save it as CSV UTF-8.") from None
        except (pa.ArrowException, OSError, csv.Error) as error:
            raise ConfigError(f"{self.path} cannot be read: {str(error).splitlines()[0]}") from None

    def _read_parquet(self) -> tuple[pa.Table, np.ndarray]:
        with pyarrow.parquet.ParquetFile(self.path) as file:
            self._find(headings := file.schema_arrow.names)
            table = file.read([headings[place] for place in self._places])
        return table.rename_columns([*map(str, self._places)]), 1 + np.arange(len(table))

    def _stream(self) -> Any:
        return pa.input_stream(self.path, "gzip" if self.path.suffix.lower() == ".gz" else None)

    def _read_text(self) -> tuple[pa.Table, np.ndarray]:
        with io.TextIOWrapper(self._stream(), "utf-8-sig") as file:
            lines = list(islice(file, TITLE_LINES))
        above, separator, headings = self._header_among(lines)
        self._find(headings)
        # Some loggers end the header with a separator, and some the rows.
        first = next(csv.reader(lines[above + 1 :] or [""], delimiter=separator))
        if abs(len(first) - len(headings)) == 1 and not max(first, headings, key=len)[-1].strip() and first:
            headings = first
        odd: list[Any] = []
        wanted = [*map(str, self._places)]

        def pass_over(row: Any) -> str:
            odd.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            self._stream(),
            pyarrow.csv.ReadOptions(
                skip_rows=above + 1, column_names=[*map(str, range(len(headings)))], use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                ignore_empty_lines=False,
                invalid_row_handler=pass_over,
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted,
                column_types=dict.fromkeys(wanted, pa.string()),
                strings_can_be_null=True,
                null_values=[""],
            ),
        )
        rows = above + 2 + np.arange(len(table) + len(odd))
        for row in odd:
            # A logger that is stopped leaves its last row cut short.
            if row.text.strip() and not (row.number == rows[-1] and row.actual_columns < len(headings)):
                raise ConfigError(
                    f"{self.path}, row {row.number}: it has {row.actual_columns} cells, but the header has "
                    f"{len(headings)}."
                )
        self._separator = separator
        return table, np.setdiff1d(rows, [row.number for row in odd], assume_unique=True)

    def _header_among(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """The first line that has most of the names: how many lie above it, its separator and its cells."""
        wanted, best = {*map(_bare, self.names)}, (0, 0, ",", next(csv.reader(lines[:1] or [""])))
        for above, line in enumerate(lines):
            for separator in SEPARATORS:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if (count := len(wanted & {*map(_bare, cells)})) > best[0]:
                    best = count, above, separator, cells
            if best[0] == len(wanted):
                break
        return best[1:]

    def _find(self, headings: list[str]) -> None:
        self._place_of, self.units = {}, {}
        for name in self.names:
            exact = [place for place, each in enumerate(headings) if each.strip() == name]
            found = exact or [place for place, each in enumerate(headings) if _bare(each) == _bare(name)]
            if len(found) != 1:
                count = "several columns that could be" if found else "no column"
                listed = ", ".join(repr(each[:40]) for each in headings[:20]) or "nothing"
                raise ConfigError(f"{self.path} has {count} {name!r}. Its header holds {listed}.")
            self._place_of[name], unit = found[0], UNIT.search(headings[found[0]])
            self.units[name] = unit and unit[1].strip()
            if unit and (own := UNIT.search(name)) and own[1].strip() != self.units[name]:
                raise ConfigError(f"{self.path} has {headings[found[0]]!r}, in another unit than {name!r}.")
        self._places = sorted({0, *self._place_of.values()})

    def _column(self, name: str) -> Any:
        column = self._table[str(self._place_of[name])].combine_chunks()
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if not _is_text(column):
            return column
        column = pc.utf8_trim(column, ' \t"')
        return pc.if_else(pc.is_in(column, pa.array(MISSING)), None, column)

    def require_one_decimal_mark(self, names: Sequence[str]) -> None:
        """Refuse numbers in which a comma or a point could as well mark thousands."""
        texts = {name: self._column(name) for name in names if self._separator != ","}
        commas = {
            name: own
            for name, each in texts.items()
            if len(own := each.filter(pc.match_substring(each, ",")))
        }
        for name, column in texts.items() if commas else ():
            if (index := pc.index(pc.match_substring(column, "."), True).as_py()) >= 0:
                self._refuse(name, index, f"{column[index].as_py()!r} has a point, beside decimal commas")
        grouped = (pc.all(pc.match_substring_regex(each, GROUPED)).as_py() for each in commas.values())
        if commas and self._separator != ";" and all(grouped):
            name, cells = next(iter(commas.items()))
            index = pc.index(texts[name], cells[0]).as_py()
            self._refuse(name, index, f"the comma in {cells[0].as_py()!r} could mark decimals or thousands")

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """``[rows, names]`` in float64, with NaN for what is missing. True and false are 1 and 0."""
        return np.stack([self._as_numbers(name, self._column(name), "a number") for name in names], 1)

    def _as_numbers(self, name: str, column: Any, meant: str) -> np.ndarray:
        cells = column
        if _is_text(column):
            cells = column if self._separator == "," else pc.replace_substring(column, ",", ".")
            if str(pc.first(cells).as_py()).lower() in ("true", "false"):
                cells = self._cast(name, cells, pa.bool_(), "true or false")
        return self._cast(name, cells, pa.float64(), meant).to_numpy(zero_copy_only=False)

    def seconds(self, name: str) -> np.ndarray:
        """``[rows]``, from numbers, ISO 8601 times, or times of day."""
        column, meant = self._column(name), "a number, or a time such as 2027-01-31 12:00:00.05"
        column = column.cast(pa.string()) if pa.types.is_time(column.type) else column
        if _is_text(column) and ":" in (first := str(pc.first(column).as_py())):
            column = pc.replace_substring(column, ",", ".")
            if re.match(r"\d\d?:", first):
                column = pc.replace_substring_regex(column, r"^(\d):", r"0\1:")
                column = pc.binary_join_element_wise("2000-01-01", column, " ")
            zone = "UTC" if re.search(r":.*(Z|[-+]\d\d:?(\d\d)?)$", first) else None
            column = self._cast(name, column, pa.timestamp("ns", zone), meant)
        if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
            times = column.to_numpy(zero_copy_only=False)
            return (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
        return self._as_numbers(name, column, meant)

    def labels(self, name: str) -> np.ndarray:
        """``[rows]``: the same number for the same value, and NaN for none."""
        return (
            self._column(name).dictionary_encode().indices.cast(pa.float64()).to_numpy(zero_copy_only=False)
        )

    def _cast(self, name: str, cells: Any, kind: pa.DataType, meant: str) -> Any:
        def fails(part: Any) -> bool:
            try:
                part.cast(kind, safe=False)
            except pa.ArrowException:
                return True
            return False

        try:
            return cells.cast(kind, safe=False)
        except pa.ArrowException:
            index = bisect_left(range(len(cells)), True, key=lambda end: fails(cells[: end + 1]))
            self._refuse(name, index, f"{cells[index].as_py()!r:.60} is not {meant}")

    def _refuse(self, name: str, index: int, cause: str) -> NoReturn:
        raise ConfigError(f"{self.place(index)}, column {name}: {cause}.")

    def place(self, index: int) -> str:
        return f"{self.path}, row {self.rows[index]}"


def _is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _bare(heading: str) -> str:
    return UNIT.sub("", heading).strip().lstrip("#").strip().casefold()


def sheets_in(root: Path) -> list[Path]:
    """``root`` if it is a file, or else those at any depth below it that are not hidden or an editor's."""
    if root.is_file():
        return [root]
    found = (path for path in root.rglob("*") if path.name.lower().endswith(SUFFIXES) and not path.is_dir())
    return sorted(path for path in found if not any(part[0] in ".~" for part in path.relative_to(root).parts))
