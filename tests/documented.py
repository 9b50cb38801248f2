"""The docs' code blocks, and the classes that docs/extending.md defines."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


for block in blocks("extending.md"):
    exec(block)
