"""The report: one page that needs no other file, with its figures as PDF and its table as CSV beside it."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

import lightmeta
from lightmeta.report.figures.comparison import compare, table_row
from lightmeta.report.runs import Group, differing_keys
from lightmeta.storage.files import is_foreign, numbered, publishing, write_rows


def write_report(groups: Sequence[Group], page: Path, left_out: Sequence[str] = ()) -> list[Path]:
    """Write the three files, and return their paths."""
    problems = dict.fromkeys(group.problem for group in groups)
    figures = {name: compare([group for group in groups if group.problem == name]) for name in problems}
    rows = [table_row(group) for group in groups]
    pdf, table = _beside(page, ".pdf"), _beside(page, ".csv")

    # TrueType fonts, because many venues refuse Matplotlib's default Type 3.
    fonts = matplotlib.rc_context({"pdf.fonttype": 42})
    with fonts, publishing(pdf, binary=True) as file, PdfPages(file) as pages:
        for figure in figures.values():
            pages.savefig(figure)
    with publishing(table) as file:
        write_rows(file, [{name: _as_text(value) for name, value in row.items()} for row in rows])

    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    html = templates.get_template("page.html").render(
        groups=groups,
        rows=rows,
        left_out=left_out,
        figures={name: _embedded(_png(figure)) for name, figure in figures.items()},
        keys=differing_keys(groups),
        pictures=_pictures,
        version=lightmeta.__version__,
    )
    with publishing(page) as file:
        file.write(html)
    return [page, pdf, table]


def _beside(page: Path, suffix: str) -> Path:
    """The user named only the page, so a file of theirs keeps its name, and ours takes the next."""
    path = page.with_suffix(suffix)
    # Release 0.1.0 kept no record, but what it wrote can be recognised. That is set aside, and renewed.
    if is_foreign(page) and is_foreign(path) and b"Written by lightmeta 0.1.0" in page.read_bytes():
        mark = {".pdf": b"/Creator (Matplotlib", ".csv": b"name,problem,runs,finished,"}[suffix]
        if mark in path.read_bytes():
            return path
    return next(each for each in numbered(path) if not (is_foreign(each) or each.is_dir()))


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160)
    return buffer.getvalue()


def _embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _pictures(folder: Path) -> dict[str, str]:
    files = [file for file in sorted(folder.glob("pictures/*.png")) if ".kept" not in file.stem]
    return {file.stem.replace("_", " "): _embedded(file.read_bytes()) for file in files}
