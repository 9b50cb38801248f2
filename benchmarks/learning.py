"""Train shipped configs through the command line, and check what they learn and how long they take.

    python benchmarks/learning.py [NAME ...]

Each agent is scored through ``lightmeta.load`` on Gymnasium envs, with tasks that no split has seen. The
results go to benchmarks/results/ and the curves to docs/curves/. The exit status is 1 if a target is missed.
"""

import argparse
import json
import math
import resource
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from measures import (
    LAST,
    coverage,
    coverage_and_hard_test,
    logged,
    model_quality,
    other_planners,
    play,
    risk_taking,
    settled_success,
    swing,
    wall_planners,
)

ROOT = Path(__file__).parents[1]


class Benchmark(NamedTuple):
    """``arguments`` of ``lightmeta fit``, and the mean over ``seeds`` that it must reach within ``minutes``.

    The score is the return of the ``trial``, of its ``last`` episode, or of that in the ``worst`` task.
    On the run's own test trials it is the ``success`` rate.
    ``measure`` adds figures; those in ``bounds`` must lie between the two numbers there, in every seed.
    If it ``collects``, it first writes a dataset of its env, and that time counts too. If it ``clusters``,
    it first makes its tasks by clustering, and is scored on the last episode of its own test trials.
    """

    arguments: str
    target: float
    minutes: float
    score: str = "trial"
    seeds: int = 3
    trials: int = 420
    measure: Callable[..., dict[str, float]] | None = None
    bounds: tuple[tuple[str, float, float], ...] = ()
    collects: bool = False
    clusters: bool = False


STEADY = ("swing", 0, 3)
NEAR = ("final_distance", 0, 0.2)
GOOD_MODEL = (("open_loop_error", 0, 0.25), ("CEM", -400, 0), ("MPPI", -400, 0))
BOREL = "--config borel.yaml --data.env="
ARM = "--config dreamer-meta.yaml --data.env=HiddenArm"
BODY = "--config pearl-cheetah.yaml --data.env="
DEFAULT = "--config default.yaml --total_steps=1e6 --data.env="
NO_PUCK = '--data.hide=["4:18","22:36"]'
WALL = "--config tdm-wall.yaml"
ROBOTICS = "--config tdm.yaml --data.num_envs=8 --data.env=gymnasium_robotics:"

BENCHMARKS = {
    "sac": Benchmark("--config sac.yaml", -200, 3, trials=100),
    "dqn": Benchmark("--config dqn.yaml", 475, 3, trials=100),
    "ppo": Benchmark("--config ppo.yaml", 475, 3, trials=100),
    "pearl": Benchmark("--config pearl.yaml", -9, 3, "last"),
    "paper-varibad": Benchmark("--config paper/varibad-gridnavi.yaml", -math.inf, 120, seeds=1),
    "pearl-two-devices": Benchmark(
        "--config pearl.yaml --trainer.devices=2 --total_steps=5e5 --model.learning_rate_decay_steps=5e5",
        -9,
        5,
        "last",
        seeds=1,
    ),
    "pearl-cheetah": Benchmark("--config pearl-cheetah.yaml", 300, 30, "worst", seeds=1, trials=40),
    "pearl-cheetah-vel": Benchmark("--config pearl-cheetah-vel.yaml", -80, 45, "last", seeds=1, trials=100),
    "pearl-ant": Benchmark(f"{BODY}AntDir", -math.inf, 60, seeds=1, trials=100),
    "pearl-walker": Benchmark(f"{BODY}WalkerRandParams", -math.inf, 60, seeds=1, trials=100),
    "default-cheetah": Benchmark(f"{DEFAULT}CheetahDir", 300, 60, "worst", seeds=1, trials=40),
    "default-ant": Benchmark(f"{DEFAULT}AntDir", -math.inf, 60, seeds=1, trials=100),
    "default-walker": Benchmark(f"{DEFAULT}WalkerRandParams", -math.inf, 60, seeds=1, trials=100),
    "varibad": Benchmark("--config varibad.yaml", 35.5, 5),
    "varibad-wind": Benchmark("--config varibad.yaml --data.env=Wind", 45, 15, seeds=1),
    "varibad-off-policy": Benchmark("--config varibad-off-policy.yaml", 80, 30, seeds=1),
    "rl2": Benchmark("--config rl2.yaml", 28, 10, seeds=1),
    "rl2-point-robot": Benchmark("--config rl2.yaml --data.env=PointRobot", -7, 3, "last", seeds=1),
    "pearl-metaworld": Benchmark(
        f"--config pearl-metaworld.yaml {NO_PUCK}", 0.8, 60, "success", seeds=1, measure=settled_success
    ),
    "pearl-metaworld-puck": Benchmark("--config pearl-metaworld.yaml", -math.inf, 60, "success", seeds=1),
    "default-metaworld": Benchmark(
        f"{DEFAULT}MetaWorldML1 {NO_PUCK}", 0.8, 60, "success", seeds=1, measure=settled_success
    ),
    "default-metaworld-max": Benchmark(
        f"{DEFAULT}MetaWorldML1 {NO_PUCK} --model.encoder=MaxMemory --model.acts_in_windows=false",
        0.8,
        60,
        "success",
        seeds=1,
        measure=settled_success,
    ),
    "borel": Benchmark(f"{BOREL}GridNavi", 35, 10, measure=swing, bounds=(STEADY,), collects=True),
    "borel-semi-circle": Benchmark(
        f"{BOREL}SemiCircle", 80, 10, measure=swing, bounds=(STEADY,), collects=True
    ),
    "borel-unstitched": Benchmark(
        f"{BOREL}GridNavi --data.stitching=false", -math.inf, 10, seeds=1, measure=swing, collects=True
    ),
    "borel-semi-circle-unmixed": Benchmark(
        f"{BOREL}SemiCircle --data.mixing=none", -math.inf, 20, seeds=1, collects=True
    ),
    "iqn": Benchmark("--config iqn.yaml", -200, 10, trials=100),
    "pearl-cvar": Benchmark(
        "--config pearl-risk.yaml",
        -math.inf,
        10,
        "last",
        measure=risk_taking,
        bounds=(("double_moves", 0, 0.2), NEAR),
    ),
    "pearl-neutral": Benchmark(
        "--config pearl-risk.yaml --model.critic.risk=neutral",
        -math.inf,
        10,
        "last",
        measure=risk_taking,
        bounds=(("double_moves", 0.8, 1), NEAR),
    ),
    "dreamer": Benchmark(
        "--config rssm.yaml", -250, 20, trials=100, measure=model_quality, bounds=GOOD_MODEL
    ),
    "dreamer-arm": Benchmark(ARM, 0.9 * 9.5, 20),
    "dreamer-arm-blind": Benchmark(f"{ARM} --model.world_model.reads_reward=false", -math.inf, 20, seeds=1),
    "dreamer-point-robot": Benchmark("--config dreamer-meta.yaml", -9, 20, "last"),
    "sac-pixels": Benchmark("--config sac-pixels.yaml", -8, 20),
    "pearl-pixels": Benchmark("--config pearl-pixels.yaml", -11, 20, "last", seeds=1),
    "mpc": Benchmark("--config mpc.yaml", -250, 15, trials=100, seeds=1),
    "tdm": Benchmark("--config tdm.yaml", 0.95, 15, "success", measure=other_planners),
    "tdm-wall": Benchmark(
        WALL, 0.8, 15, "success", seeds=5, measure=wall_planners, bounds=(("GraphSearch", 0.8, 1),)
    ),
    "tdm-distilled": Benchmark(
        f"{WALL} --model.planner=DistilledSearch --model.landmarks=128", 0.8, 15, "success"
    ),
    "tdm-reachability": Benchmark(
        f"{WALL} --model.critic=ReachabilityCritic --model.planner=GraphSearch --model.goal_radius=0.1 "
        "--model.temperature=0.02 --total_steps=3e5",
        0.8,
        10,
        "success",
    ),
    "tdm-point-maze": Benchmark(f"{ROBOTICS}PointMaze_Open-v3", 0.8, 15, "success", seeds=1),
    "tdm-fetch": Benchmark(f"{ROBOTICS}FetchReach-v4", 0.8, 15, "success", seeds=1),
    "skew-fit": Benchmark("--config skew-fit.yaml", 0.75, 10, "success", measure=coverage_and_hard_test),
    "skew-fit-unskewed": Benchmark(
        "--config skew-fit.yaml --model.skew=0", -math.inf, 10, "success", seeds=1, measure=coverage
    ),
    "skew-fit-plane": Benchmark(
        "--config skew-fit.yaml --total_steps=2e5 --data.env=GoalPoint "
        "--data.env_kwargs.image_size=16 --data.env_kwargs.start=origin",
        0.8,
        15,
        "success",
        measure=coverage,
        seeds=1,
    ),
    "pearl-clusters": Benchmark("--config pearl.yaml", -math.inf, 15, "last", seeds=1, clusters=True),
    "pearl-clusters-blind": Benchmark(
        "--config pearl.yaml --model.encoder=NoContext", -math.inf, 15, "last", seeds=1, clusters=True
    ),
}


def cpu_seconds(who: int = resource.RUSAGE_CHILDREN) -> float:
    return sum(resource.getrusage(who)[:2])


def train(
    arguments: list[str], seed: int, folder: Path, *, collects: bool = False
) -> tuple[dict[str, Any], float]:
    """The ``result.json`` of a fresh ``lightmeta fit``, and the CPU seconds that the whole command took."""
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "lightmeta", "fit", *arguments]
    start = cpu_seconds()
    if collects:
        env, logs = next(each for each in command if each.startswith("--data.env=")), folder / "logs"
        collect = ["collect", "--config=collect.yaml", env, f"--seed_everything={seed}", f"--out={logs}"]
        subprocess.run([*command[:3], *collect], check=True)
        command.append(f"--data.path={logs}")
    subprocess.run(
        [*command, f"--seed_everything={seed}", f"--trainer.default_root_dir={folder}"], check=True
    )
    return json.loads((folder / "result.json").read_text()), cpu_seconds() - start


def run(benchmark: Benchmark, seed: int, folder: Path) -> dict[str, Any]:
    arguments, earlier = benchmark.arguments.split(), 0.0
    if benchmark.clusters:
        clusters = folder.with_name(f"{folder.name}-clusters")
        _, earlier = train(["--config", "clustering.yaml"], seed, clusters)
        arguments.append(f"--data.clusters={clusters / LAST}")
    result, seconds = train(arguments, seed, folder, collects=benchmark.collects)
    summary = {"seed": seed, "seconds": round(earlier + seconds), "env_steps": result["env_steps"]}
    if benchmark.clusters:
        returns = np.round(result["returns_by_episode"], 1).tolist()
        curve = read_curve(folder, f"val/return_episode_{len(returns)}")
        return summary | {
            "score": returns[-1],
            "returns_by_episode": returns,
            "references": {},
            "curve": curve,
        }
    if benchmark.score == "success":
        curve, returns = (
            read_curve(folder, "val/success_rate"),
            np.round(result["returns_by_episode"]).tolist(),
        )
        outcome = {"score": round(result["success_rate"], 3), "returns_by_episode": returns}
        return summary | outcome | {"measures": measured(benchmark, folder), "references": {}, "curve": curve}

    played = play(folder, benchmark.trials)
    returns, task_ids = played.returns, played.task_ids
    whole = benchmark.score == "trial"
    scores = returns.sum(1) if whole else returns[:, -1]
    by_task = [scores[task_ids == task_id].mean() for task_id in np.unique(task_ids)]
    return summary | {
        "score": round(float(min(by_task) if benchmark.score == "worst" else scores.mean()), 2),
        "measures": measured(benchmark, folder, played),
        "returns_by_episode": returns.mean(0).round(2).tolist(),
        "references": {k: round(sum(v) if whole else v[-1], 2) for k, v in result["references"].items()},
        "curve": read_curve(folder, "val/return" if whole else f"val/return_episode_{returns.shape[1]}"),
    }


def measured(benchmark: Benchmark, *evidence: Any) -> dict[str, float]:
    measures = benchmark.measure(*evidence) if benchmark.measure else {}
    return {name: round(float(value), 3) for name, value in measures.items()}


def read_curve(folder: Path, column: str) -> list[tuple[int, float]]:
    return [(steps, round(value, 2)) for steps, value in logged(folder, column)]


def draw(name: str, runs: list[dict[str, Any]]) -> None:
    benchmark, figure = BENCHMARKS[name], Figure(figsize=(6.5, 3), layout="constrained")
    axes = figure.subplots()
    for each in runs:
        axes.plot(*np.transpose(each["curve"]), label=f"seed {each['seed']}")
    for (label, level), style in zip(runs[0]["references"].items(), ["--", "-.", ":"], strict=False):
        axes.axhline(level, color="grey", linestyle=style, linewidth=1, label=label)
    what = {"trial": "return", "success": "success rate"}.get(benchmark.score, "return, last episode")
    axes.set(xlabel="environment steps", ylabel=f"validation {what}")
    axes.locator_params(axis="x", nbins=6)
    axes.set_title(benchmark.arguments.removeprefix("--config "), fontsize="medium", wrap=True)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs" / "curves" / f"{name}.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"), help="where the run folders go")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    missed = False
    for name in options.names or BENCHMARKS:
        benchmark = BENCHMARKS[name]
        runs = [run(benchmark, seed, options.runs / name / f"seed-{seed}") for seed in range(benchmark.seeds)]
        (ROOT / "benchmarks" / "results" / f"{name}.jsonl").write_text(
            "".join(f"{json.dumps(r)}\n" for r in runs)
        )
        draw(name, runs)
        scores, slowest = [each["score"] for each in runs], max(each["seconds"] for each in runs)
        met = statistics.mean(scores) >= benchmark.target and slowest <= 60 * benchmark.minutes
        met &= all(
            low <= each["measures"][key] <= high for each in runs for key, low, high in benchmark.bounds
        )
        missed |= not met
        print(
            f"{name}: {statistics.mean(scores):.2f} {scores} in at most {slowest} s; "
            f"{'meets' if met else 'MISSES'} {benchmark.target} in {benchmark.minutes} minutes",
            *(each["measures"] for each in runs if benchmark.measure),
            flush=True,
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
