"""The report: one page that needs no other file, with its figures as PDF and its table beside it."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

import lightmeta
from lightmeta.report import tables
from lightmeta.report.figures.comparison import (
    against_parameters,
    compare,
    costs_over_training,
    reward_over_time,
)
from lightmeta.report.grid import grid_cells
from lightmeta.report.runs import Group, differing_keys
from lightmeta.report.verdict import Verdict
from lightmeta.storage.files import is_foreign, numbered, publishing
from lightmeta.storage.migrations import is_unrecorded_report

SECTIONS = {
    "Return against the task": against_parameters,
    "Reward within a trial": reward_over_time,
    "Costs": costs_over_training,
    "Curves": compare,
}


def write_report(
    groups: Sequence[Group],
    page: Path,
    left_out: Sequence[str] = (),
    *,
    verdict: Verdict | None = None,
    as_grid: bool = False,
) -> list[Path]:
    """Write the page and the files beside it, and return their paths. ``as_grid`` sets names against envs."""
    problems = {
        name: [each for each in groups if each.problem == name] for name in {g.problem: 0 for g in groups}
    }
    sections = {
        title: {name: figure for name, own in problems.items() if (figure := draw(own))}
        for title, draw in SECTIONS.items()
    }
    rows = [tables.table_row(group) for group in groups]
    pdf, csv, *texts = (_beside(page, suffix) for suffix in (".pdf", ".csv", ".md", ".tex"))
    cells, words = (grid_cells(rows), 1) if as_grid else (tables.result_cells(rows), 2)

    # TrueType fonts, because many venues refuse Matplotlib's default Type 3.
    fonts = matplotlib.rc_context({"pdf.fonttype": 42})
    with fonts, publishing(pdf, binary=True) as file, PdfPages(file) as pages:
        for figure in (figure for title in reversed(SECTIONS) for figure in sections[title].values()):
            pages.savefig(figure)
    with publishing(csv) as file:
        tables.write_csv(file, rows)
    for path, write in zip(texts, (tables.write_markdown, tables.write_latex), strict=True):
        with publishing(path) as file:
            write(file, cells, words)

    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    html = templates.get_template("page.html").render(
        groups=groups,
        rows=rows,
        left_out=left_out,
        verdict=verdict,
        grid=as_grid and cells,
        with_interval=tables.with_interval,
        estimates=tables.known_estimates(rows),
        sections=sections,
        image=lambda figure: _embedded(_png(figure)),
        keys=differing_keys(groups),
        pictures=_pictures,
        version=lightmeta.__version__,
    )
    with publishing(page) as file:
        file.write(html)
    return [page, pdf, csv, *texts]


def _beside(page: Path, suffix: str) -> Path:
    """The user named only the page, so a file of theirs keeps its name, and ours takes the next."""
    path = page.with_suffix(suffix)
    if is_foreign(page) and is_foreign(path) and is_unrecorded_report(page, path):
        return path
    return next(each for each in numbered(path) if not (is_foreign(each) or each.is_dir()))


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160)
    return buffer.getvalue()


def _embedded(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _pictures(folder: Path) -> dict[str, str]:
    files = [file for file in sorted(folder.glob("pictures/*.png")) if ".kept" not in file.stem]
    return {file.stem.replace("_", " "): _embedded(file.read_bytes()) for file in files}
