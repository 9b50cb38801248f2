"""What default.yaml learns of outside envs within a user's budget, beside sb3-contrib's RecurrentPPO.

    python benchmarks/few_steps.py                             rebuild docs/few-steps.md and the README
    python benchmarks/few_steps.py ROW [--seed N] [--peer]     run one cell
    python benchmarks/few_steps.py ROW --without INGREDIENT    run one cell of the ablation

Each cell's result, with its curve, is a file in benchmarks/results/few-steps/.
"""

import argparse
import json
import re
import resource
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from learning import ROOT, cpu_seconds, read_curve, train
from pages import render

RESULTS = ROOT / "benchmarks" / "results" / "few-steps"


class Row(NamedTuple):
    """``data`` settings, a budget, and the score to reach.

    The score is the return of a ``trial`` or of its ``last`` episode. If it is ``scaled``, 0 is task-blind
    and 1 the best of the family's references. A ``held_out`` env had no part in choosing the settings.
    """

    label: str
    data: dict[str, Any]
    steps: int
    target: float | None
    score: str = "trial"
    scaled: bool = False
    held_out: bool = False


def popgym(name: str, steps: int, target: float, *, held_out: bool = False) -> Row:
    return Row(name, {"env": f"popgym:popgym-{name}-v0"}, steps, target, held_out=held_out)


HEAVIER = {"model.body_mass": {"log_uniform": [0.5, 2], "scale": True}}
ROWS = {
    "repeat-previous": popgym("RepeatPreviousEasy", 30_000, 0.9),
    "repeat-first": popgym("RepeatFirstEasy", 30_000, 0.9, held_out=True),
    "cart-pole": popgym("PositionOnlyCartPoleEasy", 30_000, 0.9),
    "noisy-cart-pole": popgym("NoisyPositionOnlyCartPoleEasy", 30_000, 0.9),
    "count-recall": popgym("CountRecallEasy", 300_000, 0.9),
    "repeat-previous-medium": popgym("RepeatPreviousMedium", 300_000, 0.9),
    "mine-sweeper": popgym("MineSweeperEasy", 1_000_000, 0.69),
    "repeat-previous-hard": popgym("RepeatPreviousHard", 1_000_000, 0.5, held_out=True),
    "bandit-10": Row("Bandit, 10 pulls", {"env": "BernoulliBandit"}, 300_000, 6.55),
    "bandit-100": Row("Bandit, 100 pulls", {"env": "BernoulliBandit", "episode_steps": 100}, 1_000_000, 77),
    "t-maze": Row("Passive T-maze, length 50", {"env": "PassiveTMaze"}, 1_000_000, 0.95),
    "point-robot": Row("Point robot", {"env": "PointRobot"}, 100_000, 0.85, "last", scaled=True),
    "sparse-point": Row("Sparse point robot", {"env": "SparsePointRobot"}, 500_000, 0.8, "last", scaled=True),
    "semi-circle": Row("Semi-circle", {"env": "SemiCircle"}, 500_000, 0.8, scaled=True),
    "wind": Row("Wind", {"env": "Wind"}, 500_000, 0.8, scaled=True),
    "grid": Row("GridNavi", {"env": "GridNavi"}, 500_000, 0.8, scaled=True),
    "pendulum": Row(
        "Pendulum, g from 2 to 14", {"env": "Pendulum-v1", "vary": {"g": {"uniform": [2, 14]}}}, 50_000, None
    ),
    "hopper": Row("Hopper, masses × 0.5 to 2", {"env": "Hopper-v5", "vary": HEAVIER}, 200_000, None),
    "cheetah-vel": Row("Cheetah-vel", {"env": "CheetahVel"}, 1_000_000, -62),
}
PLAIN_CRITIC = ["--model.critic=QCritic", "--model.critic.layer_norm=true", "--model.critic.members=1"]
WITHOUT = {
    "memory": ["--model.encoder=NoMemory"],
    "order": ["--model.encoder=MeanMemory", "--model.encoder.size=32"],
    "prediction": ["--model.prediction_weight=0"],
    "forecast": ["--model.forecast_weight=0"],
    "n-step": ["--model.target_steps=1"],
    "holding": ["--model.stray_stickiness=0"],
    "informing": ["--model.informed_critic=false"],
    "head-steps": ["--model.head_steps=0"],
    "luck": ["--model.luck_weight=0"],
    "recency": ["--model.recency=0"],
    "horizon": ["--model.discount=0.97"],
    "dueling": PLAIN_CRITIC,
    "bins": [*PLAIN_CRITIC, "--model.critic.dueling=true"],
    "combinations": [*PLAIN_CRITIC, "--model.critic.combinations=false"],
    "gaps": ["--model.gap_weight=0"],
}


def scored(row: Row, returns: list[float], references: dict[str, list[float]]) -> float:
    value = {
        name: each[-1] if row.score == "last" else sum(each)
        for name, each in (references | {"": returns}).items()
    }
    if not row.scaled:
        return value[""]
    return (value[""] - value["task-blind"]) / (
        value.get("Bayes-optimal", value["oracle"]) - value["task-blind"]
    )


def run_default(row: Row, seed: int, flags: list[str], folder: Path) -> dict[str, Any]:
    data = [
        f"--data.{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in row.data.items()
    ]
    result, seconds = train(
        ["--config=default.yaml", f"--total_steps={row.steps}", *data, *flags], seed, folder
    )
    return {
        "score": scored(row, result["returns_by_episode"], result["references"]),
        "env_steps": result["env_steps"],
        "cpu_seconds": round(seconds),
        "curve": read_curve(folder, "val/return"),
    }


def run_peer(row: Row, seed: int) -> dict[str, Any]:
    import peer

    returns, references, env_steps = peer.train_and_test(row.data, row.steps, seed)
    seconds = round(cpu_seconds(resource.RUSAGE_SELF))
    return {"score": scored(row, returns, references), "env_steps": env_steps, "cpu_seconds": seconds}


def cells(name: str, variant: str) -> list[dict[str, Any]]:
    return [
        json.loads(path.read_text(encoding="utf-8"))
        for path in sorted(RESULTS.glob(f"{name}.{variant}.*.json"))
    ]


def shown(runs: list[dict[str, Any]]) -> str:
    scores = [run["score"] for run in runs]
    spread = f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.2f}{spread}".replace("-", "−") if runs else ""


def pages() -> dict[Path, str]:
    """The text of each page that shows these results."""
    main, ablation = [], []
    for name, row in ROWS.items():
        ours, theirs = cells(name, "default"), cells(name, "peer")
        seconds = [max((run["cpu_seconds"] for run in runs), default="") for runs in (ours, theirs)]
        if ours:
            about = {
                "Env": row.label + " (held out)" * row.held_out,
                "Env steps": row.steps,
                "Seeds": len(ours),
            }
            results = {"Default": shown(ours), "CPU seconds": seconds[0], "RecurrentPPO": shown(theirs)}
            main.append(
                about
                | results
                | {"Its CPU seconds": seconds[1], "Target": f"{row.target or ''}".replace("-", "−")}
            )
        for part in (part for part in WITHOUT if cells(name, part)):
            ablation.append(
                {"Without": part, "Env": row.label, "Seeds": len(cells(name, part))}
                | {"Score": shown(cells(name, part)), "With it": shown(ours)}
            )
    missing = [row.label for name, row in ROWS.items() if not cells(name, "default")]
    page = render(
        "few-steps.md.jinja",
        {"main": main, "ablation": sorted(ablation, key=lambda row: row["Without"]), "missing": missing},
    )
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    table = re.search(r"(\|.*\n)+", page)[0]
    return {
        ROOT / "docs" / "few-steps.md": page,
        ROOT / "README.md": re.sub(r"(?<=<!-- few-steps -->\n)(\|.*\n)*", table, readme),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("row", nargs="?", choices=ROWS, metavar="ROW", help=f"one of: {', '.join(ROWS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--without", choices=WITHOUT)
    options = parser.parse_args()
    if options.row is None:
        for path, text in pages().items():
            path.write_text(text, encoding="utf-8")
        return
    cell = f"{options.row}.{'peer' if options.peer else options.without or 'default'}.{options.seed}"
    row, flags = ROWS[options.row], WITHOUT.get(options.without, [])
    folder = Path("runs", "few-steps", cell)
    if options.peer:
        result = run_peer(row, options.seed)
    else:
        result = run_default(row, options.seed, [*flags, "--trainer.accelerator=cpu"], folder)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{cell}.json").write_text(json.dumps(result | {"score": round(result["score"], 4)}) + "\n")
    print(f"{cell}: {result['score']:.3f}; CPU seconds: {result['cpu_seconds']}")


if __name__ == "__main__":
    main()
