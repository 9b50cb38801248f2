"""Compare methods and parts across task families, on one scale.

    python benchmarks/comparison.py                    rebuild docs/comparison.md
    python benchmarks/comparison.py ROW [FAMILY ...]   train that row's cells again

Each cell's runs, with their curves, are in benchmarks/results/comparison/. The exit status is 1 if a seed
of a cell that was trained falls below its row's floor.
"""

import argparse
import json
import math
import statistics
import sys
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
TITLES = FAMILIES | {"GoalSequence": "Goal sequence"}
SCORED_ON_LAST_EPISODE = ("PointRobot", "SparsePointRobot")
# The episodes of a family's own trials, and of those that are long enough for posterior sampling.
EPISODES = dict(zip(TITLES, [3, 3, 2, 1, 4, 2], strict=True))
LONG_TRIALS = dict(zip(FAMILIES, [8, 8, 8, 1, 20], strict=True))


class Row(NamedTuple):
    """``arguments`` of ``lightmeta fit``, on trials of ``episodes``. No seed may score below ``floor``."""

    label: str
    arguments: str
    families: tuple[str, ...] = tuple(FAMILIES)
    seeds: int = 1
    episodes: dict[str, int] = EPISODES
    floor: float = -math.inf


def pearl_with(label: str, arguments: str) -> Row:
    return Row(label, f"--config=pearl.yaml --total_steps=3e5 {arguments}", ("PointRobot",))


def blocks(*names: str) -> str:
    return " ".join(f"--model.latent+={name}Block" for name in names)


ENCODERS = ["Product", "TemperedProduct", "Mean", "Recurrent", "CausalAttention", "SetAttention"]
LATENTS = ["Categorical", "Dirichlet", "LogitNormal", "Deterministic"]
SPARSE, MOVING = ("SparsePointRobot",), ("GoalSequence",)

TABLES = {
    "methods": {
        "pearl": Row("PEARL", "--config=pearl.yaml", seeds=3, episodes=LONG_TRIALS, floor=0),
        "varibad": Row("VariBAD", "--config=varibad.yaml", seeds=3, floor=0.7),
        "rl2": Row("RL²", "--config=rl2.yaml", seeds=3, floor=0.7),
        "default": Row("`default.yaml`", "--config=default.yaml"),
    },
    "candidates": {"recurrent-sac": Row("SAC with memory", "--config=recurrent-sac.yaml")},
    "exploration": {
        "metacure": Row("MetaCURE", "--config=metacure.yaml", SPARSE, seeds=3, floor=0.7),
    },
    "stages": {
        "ocean-step": Row("z_t alone", "--config=ocean.yaml --model.encoder=NoContext", MOVING, seeds=3),
        "ocean-global": Row(
            "z alone",
            "--config=ocean.yaml --model.step_latent=null --model.reward_prediction_weight=3",
            MOVING,
            seeds=3,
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
    episodes = row.episodes[family]
    data = [f"--data.env={family}", f"--data.episodes_per_trial={episodes}"]
    result, seconds = train([*row.arguments.split(), *data], seed, folder)
    by_episode = {"agent": result["returns_by_episode"], **result["references"]}
    # A long trial begins with one of the family's own length.
    last, own = family in SCORED_ON_LAST_EPISODE, EPISODES[family]
    scored = range(own if last else 1, own + 1)
    curves = [
        read_curve(folder, f"val/return_episode_{each}" if episodes > 1 else "val/return") for each in scored
    ]
    return {
        "seed": seed,
        "seconds": round(seconds),
        "env_steps": result["env_steps"],
        "test_trials": result["test_trials"],
        "returns": {name: round(sum(each[at - 1] for at in scored), 3) for name, each in by_episode.items()},
        "last_returns": {name: round(each[-1], 3) for name, each in by_episode.items()},
        "curve": [(at[0][0], round(sum(value for _, value in at), 2)) for at in zip(*curves, strict=True)],
    }


def normalised(value: float, returns: dict[str, float]) -> float:
    """0 is task-blind, and 1 is Bayes-optimal where that is known and the oracle otherwise."""
    best = returns.get("Bayes-optimal", returns["oracle"])
    return (value - returns["task-blind"]) / (best - returns["task-blind"])


def stored(name: str, family: str) -> list[dict[str, Any]]:
    path = RESULTS / f"{name}-{family}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def scores(runs: list[dict[str, Any]], returns: str = "returns") -> list[float]:
    return [normalised(each[returns]["agent"], each[returns]) for each in runs]


def cell(scores: list[float]) -> str:
    """The mean, and the range of the seeds."""
    spread = f" ({min(scores):.2f} to {max(scores):.2f})" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.2f}{spread}".replace("-", "−") if scores else "not run"


def table(rows: dict[str, Row]) -> list[dict[str, Any]]:
    lines = []
    for name, row in rows.items():
        cells = {TITLES[family]: stored(name, family) for family in row.families}
        runs = [each for own in cells.values() for each in own]
        steps = min((each["env_steps"] for each in runs), default=0)
        cost = {
            "Env steps": int(float(f"{steps:.2g}")),
            "Seconds": max((each["seconds"] for each in runs), default=0),
        }
        lines.append({"": row.label, **{family: cell(scores(own)) for family, own in cells.items()}, **cost})
    return lines


def draw(rows: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(12, 2.9), layout="constrained")
    for axes, (family, title) in zip(
        figure.subplots(1, len(FAMILIES), sharey=True), FAMILIES.items(), strict=True
    ):
        for index, (name, row) in enumerate(rows.items()):
            for each in stored(name, family):
                steps, values = zip(*each["curve"], strict=True)
                label = row.label.strip("`") if each["seed"] == 0 and family == "GridNavi" else None
                curve = [normalised(value, each["returns"]) for value in values]
                axes.plot([count / 1e6 for count in steps], curve, f"C{index}", linewidth=1, label=label)
        axes.set(title=title, xlabel="million env steps", ylim=(-0.75, 1.05))
    figure.axes[0].set_ylabel("validation score")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def pages() -> dict[Path, str]:
    """The docs' page."""
    sampling = [
        {"": "Episodes in a trial"} | {title: LONG_TRIALS[family] for family, title in FAMILIES.items()},
        {"": "The last of them"}
        | {
            title: cell(scores(stored("pearl", family), "last_returns")) for family, title in FAMILIES.items()
        },
    ]
    tables = {name: table(rows) for name, rows in TABLES.items()}
    page = render("comparison.md.jinja", tables | {"sampling": sampling})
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
    missed = False
    for family in options.families or row.families:
        name = f"{options.row}-{family}"
        runs = [run(row, family, seed, options.runs / name / f"seed-{seed}") for seed in range(row.seeds)]
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in runs))
        print(f"{name}: {cell(scores(runs))}; last episode {cell(scores(runs, 'last_returns'))}", flush=True)
        missed |= min(scores(runs)) < row.floor
    sys.exit(missed)


if __name__ == "__main__":
    main()
