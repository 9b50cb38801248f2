"""Rebuild the pages that show the cases' records, and the README's table: ``python benchmarks/pages.py``."""

import re
from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from cases import CASES, FAMILIES, FIVE
from records import Record, normalised, read
from rendering import markdown_table, render

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("benchmarks", "comparison", "few-steps", "adapting")
Rows = list[dict[str, Any]]


def number(value: float, places: int = 2) -> str:
    """Halves round away from zero, as they are written and not as they are stored."""
    return str(Decimal(f"{value:.9f}").quantize(Decimal(10) ** -places, ROUND_HALF_UP))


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
        spread = f" ± {number(stdev(self.scores))}" if len(self) > 1 else ""
        return number(self.mean()) + spread if self else ""

    def returns(self, places: int, last_comma: str = ", ") -> str:
        """The mean of each episode."""
        by_episode = zip(*(each.returns_by_episode for each in self.records), strict=True)
        texts = [f"{Decimal(number(mean(each), places)):,}" for each in by_episode]
        return last_comma.join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))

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

    def time(self, unit: str = "") -> str:
        """The slowest seed's. A bare number leaves it to its page to name the machine of a whole command."""
        if not self:
            return ""
        slowest = max(self.records, key=lambda each: each.seconds)
        amount = f"{round(slowest.seconds / 60) if unit == 'min' else slowest.seconds:,} {unit}".rstrip()
        if slowest.clock == "training":
            return f"{amount} of training, {slowest.machine}"
        return f"{amount}, {slowest.machine}" if unit and slowest.machine else amount


def _in(table: str) -> list[str]:
    return [name for name, case in CASES.items() if case.table == table]


def comparison(table: str) -> Rows:
    rows: dict[str, list[str]] = {}
    for name in _in(table):
        rows.setdefault(CASES[name].label, []).append(name)
    return [
        {"": label}
        | {FAMILIES[CASES[name].data["env"]][0]: spanned(Shown(name).scores) for name in names}
        | {"Env steps": Shown(*names).env_steps or "", "Seconds": Shown(*names).time()}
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


def few_steps() -> Rows:
    return [
        {"Env": CASES[name].label, "Env steps": CASES[name].steps, "Seeds": len(ours)}
        | {"Default": ours.deviated(), "CPU seconds": ours.time()}
        | {"RecurrentPPO": (peer := Shown(f"{name}.peer")).deviated(), "Its CPU seconds": peer.time()}
        | {"Target": f"{CASES[name].target or ''}"}
        for name in _in("few-steps")
        if (ours := Shown(name))
    ]


def ablation() -> Rows:
    return [
        {"Without": name.partition(".without-")[2], "Env": CASES[name].label, "Seeds": len(found)}
        | {"Score": found.deviated(), "With it": Shown(name.partition(".")[0]).deviated()}
        for name in _in("without")
        if (found := Shown(name))
    ]


def pages() -> dict[Path, str]:
    """The text of each file that shows the records."""
    missing = [
        f"{CASES[name].label} at {CASES[name].steps:,} steps" for name in _in("few-steps") if not read(name)
    ]
    context = {
        each.__name__: each for each in (Shown, number, spanned, comparison, sampling, few_steps, ablation)
    }
    context |= {"cases": CASES, "missing": missing}
    texts = {ROOT / "docs" / f"{page}.md": _signed(render(f"{page}.md.jinja", context)) for page in PAGES}
    readme, table = (ROOT / "README.md").read_text(encoding="utf-8"), _signed(markdown_table(few_steps()))
    return texts | {ROOT / "README.md": re.sub(r"(?<=<!-- few-steps -->\n)(\|.*\n)*", f"{table}\n", readme)}


def _signed(text: str) -> str:
    return re.sub(r"(?<=[ (])-(?=\d)", "−", text)


def write() -> None:
    for path, text in pages().items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write()
