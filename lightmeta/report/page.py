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
from lightmeta.report.figures.comparison import against_parameters, compare, reward_over_time
from lightmeta.report.runs import Group, differing_keys
from lightmeta.report.verdict import Verdict
from lightmeta.storage.files import is_foreign, numbered, publishing

SECTIONS = {
    "Return against the task": against_parameters,
    "Reward within a trial": reward_over_time,
    "Curves": compare,
}
TABLES = {".csv": tables.write_csv, ".md": tables.write_markdown, ".tex": tables.write_latex}


def write_report(
    groups: Sequence[Group], page: Path, left_out: Sequence[str] = (), *, verdict: Verdict | None = None
) -> list[Path]:
    """Write the page and the files beside it, and return their paths."""
    problems = {
        name: [each for each in groups if each.problem == name] for name in {g.problem: 0 for g in groups}
    }
    sections = {
        title: {name: figure for name, own in problems.items() if (figure := draw(own))}
        for title, draw in SECTIONS.items()
    }
    rows = [tables.table_row(group) for group in groups]
    pdf, *written = (_beside(page, suffix) for suffix in (".pdf", *TABLES))

    # TrueType fonts, because many venues refuse Matplotlib's default Type 3.
    fonts = matplotlib.rc_context({"pdf.fonttype": 42})
    with fonts, publishing(pdf, binary=True) as file, PdfPages(file) as pages:
        for figure in (figure for title in reversed(SECTIONS) for figure in sections[title].values()):
            pages.savefig(figure)
    for path, write in zip(written, TABLES.values(), strict=True):
        with publishing(path) as file:
            write(file, rows)

    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    html = templates.get_template("page.html").render(
        groups=groups,
        rows=rows,
        left_out=left_out,
        verdict=verdict,
        estimates=tables.known_estimates(rows),
        sections=sections,
        image=lambda figure: _embedded(_png(figure)),
        keys=differing_keys(groups),
        pictures=_pictures,
        version=lightmeta.__version__,
    )
    with publishing(page) as file:
        file.write(html)
    return [page, pdf, *written]


def _beside(page: Path, suffix: str) -> Path:
    """The user named only the page, so a file of theirs keeps its name, and ours takes the next."""
    path = page.with_suffix(suffix)
    # Release 0.1.0 kept no record, but what it wrote can be recognised. That is set aside, and renewed.
    if is_foreign(page) and is_foreign(path) and b"Written by lightmeta 0.1.0" in page.read_bytes():
        mark = {".pdf": b"/Creator (Matplotlib", ".csv": b"name,problem,runs,finished,"}.get(suffix)
        if mark and mark in path.read_bytes():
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
