"""Train cases on all cores, record them in benchmarks/results/, and rebuild the pages and their curves.

    python benchmarks/run.py CASE ...    names or patterns, such as sac or 'few-steps/wind*'
    python benchmarks/run.py             list the cases

The same command again continues, and only scores what is finished. To train afresh, name another --runs.
The exit status is 1 if a case that it ran misses a target, a floor, a bound or a time.
"""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import torch

import curves
import pages
import records
from cases import CASES
from machine import processor
from procedures import Bench, provide_examples
from scoring import misses, records_of


def standing(name: str) -> str:
    if not (found := records.read(name)):
        return f"{name}: not run"
    scores = ", ".join(f"{each.score:.4g}" for each in found if each.score is not None) or "recorded"
    return f"{name}: {scores}" + "".join(f"; MISSES {each}" for each in misses(CASES[name], found))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", metavar="CASE")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"), help="where the run folders go")
    parser.add_argument("--jobs", type=int, help="the runs that train at once; by default one for each core")
    parser.add_argument("--machine", default=processor(), help="what the records call this machine")
    options = parser.parse_args(arguments)
    if not options.patterns:
        print(*map(standing, CASES), sep="\n")
        return 0
    matches = {each: [name for name in CASES if fnmatchcase(name, each)] for each in options.patterns}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"no case is called {', '.join(unknown)}. Name none to list them.")
    names = list(dict.fromkeys(name for own in matches.values() for name in own))

    # A process that has used a pool of threads cannot fork runs that use one.
    torch.set_num_threads(1)
    bench = Bench(CASES, options.runs.resolve(), options.jobs)
    provide_examples(bench.folder / "examples")
    for name in bench.train(names):
        case = CASES[name]
        found = records_of(case, bench.outcomes[name], bench.outcomes.get(case.needs), options.machine)
        records.write(name, found)
        curves.redraw(name)
        pages.write()
    print(*map(standing, names), sep="\n")
    return int(any(misses(CASES[name], records.read(name)) for name in names))


if __name__ == "__main__":
    sys.exit(main())
