"""Rebuild docs/learning.md and the README's table from the records: ``python benchmarks/pages.py``."""

import re
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from case import Case
from cases import CASES, FAMILIES, FIVE, WITHOUT
from records import Record, normalised, read
from rendering import markdown_table, render

ROOT = Path(__file__).resolve().parents[1]
HEADLINES = ("heater", "walker", "cheetah-vel-300k", "half-cheetah", "ant")
Rows = list[dict[str, Any]]


def number(value: float, places: int = 2) -> str:
    """Halves round away from zero, as they are written and not as they are stored."""
    return format(Decimal(f"{value:.9f}").quantize(Decimal(10) ** -places, ROUND_HALF_UP), "zf")


def spanned(values: Sequence[float], places: int = 2, unit: str = "") -> str:
    """The mean, and the range of the seeds."""
    if not values:
        return "not run"
    spread = f" ({number(min(values), places)} to {number(max(values), places)})" if len(values) > 1 else ""
    return number(mean(values), places) + unit + spread


class Shown:
    """The records of some cases, as cells. It is false if they have none."""

    def __init__(self, *names: str) -> None:
        self.records: list[Record] = [each for name in names for each in read(name)]
        self.scores = [each.score for each in self.records]

    def __len__(self) -> int:
        return len(self.records)

    def each(self, measure: str) -> list[float]:
        return [each.measures[measure] for each in self.records]

    def mean(self, measure: str = "") -> float:
        """Of the score, by default."""
        return mean(self.each(measure) if measure else self.scores)

    def percent(self, measure: str = "") -> str:
        return number(100 * self.mean(measure), 1).removesuffix(".0") + "%"

    def percents(self, measure: str = "", places: int = 1) -> str:
        """With the range, if the seeds differ."""
        values = [100 * each for each in (self.each(measure) if measure else self.scores)]
        if len({*values}) == 1:
            return self.percent(measure)
        return re.sub(r"\b100\.0", "100", spanned(values, places, "%"))

    def deviated(self) -> str:
        """To three digits, or two places."""
        if not self:
            return ""
        places = max(0, 3 - len(str(int(abs(self.mean())))))
        figures = [self.mean(), stdev(self.scores)] if len(self) > 1 else [self.mean()]
        return " ± ".join(f"{Decimal(number(each, places)):,}" for each in figures)

    def scored(self) -> str:
        return spanned(self.scores)

    def returns(self, places: int) -> str:
        """The mean of each episode."""
        by_episode = zip(*(each.returns_by_episode for each in self.records), strict=True)
        return ", ".join(f"{Decimal(number(mean(each), places)):,}" for each in by_episode)

    def references(self, *names: str, places: int = 1) -> str:
        return ", ".join(f"{name} {number(self.records[0].references[name], places)}" for name in names)

    @property
    def least_measure(self) -> float:
        return min(value for each in self.records for value in each.measures.values())

    @property
    def pooled(self) -> dict[str, float]:
        return self.records[0].pooled

    @property
    def env_steps(self) -> int:
        """The fewest, to two digits."""
        return int(float(f"{min((each.env_steps for each in self.records), default=0):.2g}"))

    @property
    def steps(self) -> str:
        return f"{self.env_steps / 1e6:g}M" if self.env_steps >= 1e6 else f"{self.env_steps / 1e3:g}k"

    @property
    def seconds(self) -> int:
        return max(each.seconds for each in self.records)


def _in(table: str) -> list[str]:
    return [name for name, case in CASES.items() if case.table == table]


def comparison(table: str) -> Rows:
    rows: dict[str, list[str]] = {}
    for name in _in(table):
        rows.setdefault(CASES[name].label, []).append(name)
    return [
        {"": label}
        | {FAMILIES[CASES[name].data["env"]][0]: spanned(Shown(name).scores) for name in names}
        | {"Env steps": Shown(*names).steps}
        for label, names in rows.items()
    ]


def sampling() -> Rows:
    """PEARL in the last episode of its long trials."""
    episodes, scores = {"": "Episodes in a trial"}, {"": "The last of them"}
    for family in FIVE:
        title, *_, episodes[title] = FAMILIES[family]
        found = read(f"comparison/pearl-{family}")
        lasts = [{key.removeprefix("last "): value for key, value in each.measures.items()} for each in found]
        scores[title] = spanned([normalised(each["agent"], each) for each in lasts])
    return [episodes, scores]


def _references(name: str, case: Case) -> str:
    others = {"peer": "RecurrentPPO", "without-memory": "No memory", "told": "Told the task"}
    found = {label: Shown(f"{name}.{suffix}").deviated() for suffix, label in others.items()}
    texts = [case.reference, *(f"{label}: {text}" for label, text in found.items() if text)]
    return "; ".join(filter(None, texts))


def few_steps(names: Sequence[str] = ()) -> Rows:
    return [
        {"Env": case.label + ", scaled" * case.scaled, "Env steps": ours.steps, "Seeds": len(ours)}
        | {"Return": ours.deviated(), "Seconds": ours.seconds, "Reference": _references(name, case)}
        for name in names or _in("few-steps")
        if (case := CASES[name]) and (ours := Shown(name))
    ]


def ablation() -> Rows:
    def cell(found: Shown) -> str:
        has_chatter = found and "chatter" in found.records[0].measures
        return found.deviated() + (f"; {number(found.mean('chatter'))}" if has_chatter else "")

    envs = [name for name in _in("few-steps") if any(Shown(f"{name}.without-{part}") for part in WITHOUT)]
    suffixes = {"None: the full method": ""}
    for part, (flags, _) in WITHOUT.items():
        key, value = next(iter(flags.items()))
        setting = f"{key.removeprefix('model.')}: {'null' if value is None else value}"
        suffixes[f"{part.replace('-', ' ').capitalize()}, `{setting}`"] = f".without-{part}"
    return [
        {"Without": label} | {CASES[name].label: cell(Shown(name + suffix)) for name in envs}
        for label, suffix in suffixes.items()
        if Shown(*(name + suffix for name in envs))
    ]


def pages() -> dict[Path, str]:
    """The text of each file that shows the records."""
    missing = [
        f"{CASES[name].label} at {CASES[name].steps:,} steps" for name in _in("few-steps") if not read(name)
    ]
    context = {
        each.__name__: each for each in (Shown, number, spanned, comparison, sampling, few_steps, ablation)
    }
    page = _signed(render("learning.md.jinja", context | {"cases": CASES, "missing": missing}))
    table = _signed(markdown_table(few_steps([f"few-steps/{name}" for name in HEADLINES])))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    readme = re.sub(r"(?<=<!-- headlines -->\n)(\|.*\n)*", f"{table}\n", readme)
    return {ROOT / "docs" / "learning.md": page, ROOT / "README.md": readme}


def _signed(text: str) -> str:
    return re.sub(r"(?<=[ (])-(?=\d)", "−", text)


def write() -> None:
    for path, text in pages().items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write()
