"""Compare methods and parts across task families, on one scale.

    python benchmarks/comparison.py                    rebuild docs/comparison.md
    python benchmarks/comparison.py ROW [FAMILY ...]   train that row's cells again

Each cell's runs, with their curves, are in benchmarks/results/comparison/.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from learning import ROOT, read_curve, train
from pages import render

RESULTS = ROOT / "benchmarks" / "results" / "comparison"
FAMILIES = {
    "PointRobot": "Point robot",
    "SparsePointRobot": "Sparse point",
    "SemiCircle": "Semi-circle",
    "Wind": "Wind",
    "GridNavi": "GridNavi",
}
SCORED_ON_LAST_EPISODE = ("PointRobot", "SparsePointRobot")


class Row(NamedTuple):
    """``arguments`` of ``lightmeta fit``. Training stops early enough for the whole to fit in ``minutes``."""

    label: str
    arguments: str
    minutes: int
    families: tuple[str, ...] = tuple(FAMILIES)
    seeds: int = 1


def budget(steps: str, own: str) -> str:
    """Only the rate's decay is shortened: all else is as at the config's ``own`` budget."""
    return f"--total_steps={steps} --planned_steps={own} --model.learning_rate_decay_steps={steps}"


def pearl_with(label: str, arguments: str) -> Row:
    return Row(label, f"--config=pearl.yaml {budget('2e5', '36e4')} {arguments}", 3, ("PointRobot",))


def blocks(*names: str) -> str:
    return " ".join(f"--model.latent+={name}Block" for name in names)


ENCODERS = ["Product", "TemperedProduct", "Mean", "Recurrent", "CausalAttention", "SetAttention"]
LATENTS = ["Categorical", "Dirichlet", "LogitNormal", "Deterministic"]
SPARSE = ("SparsePointRobot",)

TABLES = {
    "methods": {
        "pearl": Row("PEARL", "--config=pearl.yaml", 4, seeds=3),
        "varibad": Row("VariBAD", f"--config=varibad.yaml {budget('3e6', '6e6')}", 4, seeds=3),
        "rl2": Row("RL²", "--config=rl2.yaml", 4, seeds=3),
        "default": Row(
            "`default.yaml`",
            f"--config=default.yaml {budget('3e6', '8e6')} --model.entropy_decay_steps=3e6",
            4,
            seeds=3,
        ),
    },
    "default": {"default-full": Row("`default.yaml`", "--config=default.yaml", 15)},
    "candidates": {"recurrent-sac": Row("SAC with memory", "--config=recurrent-sac.yaml", 4)},
    "exploration": {
        "metacure": Row("MetaCURE", "--config=metacure.yaml", 15, SPARSE),
        "pearl-likewise": Row(
            "PEARL, with the same settings", "--config=metacure.yaml --model=PEARL", 15, SPARSE
        ),
    },
    "parts": {
        "no-context": pearl_with("`NoContext`", "--model.encoder=NoContext"),
        **{
            name.lower(): pearl_with(f"`{name}Encoder`", f"--model.encoder={name}Encoder")
            for name in ENCODERS
        },
        **{name.lower(): pearl_with(f"`{name}Block`", blocks(name)) for name in LATENTS},
        "all-blocks": pearl_with(
            "Gaussian and the three simplex blocks, 4 each",
            f"{blocks('Gaussian', *LATENTS[:3])} --model.latent_size=4",
        ),
        "step-latent": pearl_with("`StepLatent`", "--model.step_latent=StepLatent"),
        "step-latent-alone": pearl_with(
            "`StepLatent`, with `NoContext`", "--model.encoder=NoContext --model.step_latent=StepLatent"
        ),
        "true-task": pearl_with("`TrueTask`", "--model.encoder=TrueTask"),
    },
}
ROWS = {name: row for rows in TABLES.values() for name, row in rows.items()}


def run(row: Row, family: str, seed: int, folder: Path) -> dict[str, Any]:
    limit = f"--trainer.max_time=00:00:{row.minutes - 1:02}:40"
    result, seconds = train([*row.arguments.split(), f"--data.env={family}", limit], seed, folder)
    last = family in SCORED_ON_LAST_EPISODE
    returns = {"agent": result["returns_by_episode"], **result["references"]}
    return {
        "seed": seed,
        "seconds": round(seconds),
        "env_steps": result["env_steps"],
        "test_trials": result["test_trials"],
        "returns": {name: round(each[-1] if last else sum(each), 3) for name, each in returns.items()},
        "curve": read_curve(folder, "val/return_episode_3" if last else "val/return"),
    }


def normalised(value: float, returns: dict[str, float]) -> float:
    """0 is task-blind, and 1 is Bayes-optimal where that is known and the oracle otherwise."""
    best = returns.get("Bayes-optimal", returns["oracle"])
    return (value - returns["task-blind"]) / (best - returns["task-blind"])


def stored(name: str, family: str) -> list[dict[str, Any]]:
    path = RESULTS / f"{name}-{family}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def cell(runs: list[dict[str, Any]]) -> str:
    scores = [normalised(each["returns"]["agent"], each["returns"]) for each in runs]
    spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.2f}{spread}".replace("-", "−") if scores else "not run"


def table(rows: dict[str, Row]) -> list[dict[str, Any]]:
    lines = []
    for name, row in rows.items():
        cells = {FAMILIES[family]: stored(name, family) for family in row.families}
        runs = [each for own in cells.values() for each in own]
        steps = min((each["env_steps"] for each in runs), default=0)
        cost = {
            "Env steps": int(float(f"{steps:.2g}")),
            "Seconds": max((each["seconds"] for each in runs), default=0),
        }
        lines.append({"": row.label, **{family: cell(own) for family, own in cells.items()}, **cost})
    return lines


def draw(rows: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(12, 2.9), layout="constrained")
    for axes, (family, title) in zip(
        figure.subplots(1, len(FAMILIES), sharey=True), FAMILIES.items(), strict=True
    ):
        for index, (name, row) in enumerate(rows.items()):
            for each in stored(name, family):
                steps, values = zip(*each["curve"], strict=True)
                label = row.label.strip("`") if each["seed"] == 0 and family == "PointRobot" else None
                scores = [normalised(value, each["returns"]) for value in values]
                axes.plot([count / 1e6 for count in steps], scores, f"C{index}", linewidth=1, label=label)
        axes.set(title=title, xlabel="million env steps", ylim=(-0.75, 1.05))
    figure.axes[0].set_ylabel("validation score")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def pages() -> dict[Path, str]:
    """The docs' page."""
    page = render("comparison.md.jinja", {name: table(rows) for name, rows in TABLES.items()})
    return {ROOT / "docs" / "comparison.md": page}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("row", nargs="?", choices=ROWS, metavar="ROW", help=f"one of: {', '.join(ROWS)}")
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default all of the row's")
    parser.add_argument("--runs", type=Path, default=Path("runs/comparison"), help="where the run folders go")
    options = parser.parse_args()
    if options.row is None:
        for path, text in pages().items():
            path.write_text(text, encoding="utf-8")
        draw(TABLES["methods"]).savefig(ROOT / "docs" / "curves" / "comparison.png", dpi=90)
        return
    row = ROWS[options.row]
    if set(options.families) - set(row.families):
        parser.error(f"the families of {options.row} are {', '.join(row.families)}")
    for family in options.families or row.families:
        name = f"{options.row}-{family}"
        runs = [run(row, family, seed, options.runs / name / f"seed-{seed}") for seed in range(row.seeds)]
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in runs))
        print(f"{name}: {cell(runs)}", flush=True)


if __name__ == "__main__":
    main()
