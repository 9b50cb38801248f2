"""Time lightmeta beside its peers, and rebuild docs/speed.md.

    python benchmarks/speed.py [TABLE ...]

It needs a quiet machine and the benchmarks extra. With a GPU it runs the GPU's tests and measures its tables,
and without one the CPU's. The other device's come from benchmarks/results/speed.json, as do tables that
are not named.
"""

import argparse
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

import interfaces
import racing
import timings
import together
from machine import processor
from rendering import markdown_table, render

HERE = Path(__file__).parent
RESULTS, PAGE = HERE / "results" / "speed.json", HERE.parent / "docs" / "speed.md"
PACKAGES = ("torch", "sbx-rl", "jax", "stable-baselines3")
TABLES = {
    "cpu": [
        *(racing.beside_peers, racing.cheetah, timings.updates, timings.agent_steps, timings.batched_rows),
        *(interfaces.interfaces, interfaces.logs, interfaces.memory, together.seeds, together.overlap),
    ],
    "cuda": [timings.gpu_tests, racing.beside_peers, timings.updates, together.seeds, timings.papers],
}


def machine() -> str:
    cpu = f"{processor()} ({os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()})"
    gpu = [torch.cuda.get_device_name()] if timings.DEVICE == "cuda" else []
    versions = [f"{name} {importlib.metadata.version(name)}" for name in PACKAGES]
    return ", ".join([*gpu, cpu, platform.system(), *versions])


def page(results: dict[str, Any]) -> str:
    return render("speed.md.jinja", results)


def main() -> None:
    tables = {table.__name__: table for table in TABLES[timings.DEVICE]}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="TABLE", help=f"any of: {', '.join(tables)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(tables):
        parser.error(f"unknown table: {', '.join(unknown)}")
    torch.set_num_threads(1)
    cores = os.sched_getaffinity(0)
    for name in names or tables:
        # JAX would use every core.
        is_race = timings.DEVICE == "cpu" and tables[name].__module__ == racing.__name__
        os.sched_setaffinity(0, {max(cores)} if is_race else cores)
        rows = tables[name]()
        results = json.loads(RESULTS.read_text(encoding="utf-8"))
        print(markdown_table(rows), end="\n\n", flush=True)
        # A table that is measured alone may come from another machine than the rest.
        results.setdefault(timings.DEVICE, {}).update({f"{name}_machine": machine(), name: rows})
        RESULTS.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    PAGE.write_text(page(results), encoding="utf-8")


if __name__ == "__main__":
    main()
