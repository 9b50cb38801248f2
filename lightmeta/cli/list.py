"""``lightmeta list``."""

import argparse
from collections.abc import Sequence

from lightmeta.catalog import FAMILIES, METHODS, shipped_configs


def run(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="lightmeta list", description="Show what ships.").parse_args(arguments)
    # A shipped config's first line is a comment that says what it is.
    configs = {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in shipped_configs().items()
    }
    sections = {
        "Configs (--config NAME)": configs,
        "Methods (class_path: NAME)": {name: entry.summary for name, entry in METHODS.items()},
        "Task families (--data.env=NAME)": {
            name: entry.summary + f" ({entry.extra} extra)" * bool(entry.extra)
            for name, entry in FAMILIES.items()
        },
    }
    for title, rows in sections.items():
        width = max(map(len, rows))
        print(title, *(f"  {name:<{width}}  {summary}" for name, summary in rows.items()), "", sep="\n")
