"""Train shipped configs through the command line, and check what they learn and how long they take.

    python benchmarks/learning.py [NAME ...]

Each agent is scored through ``lightmeta.load`` on Gymnasium envs, with tasks that no split has seen. The
results go to benchmarks/results/ and the curves to docs/curves/. The exit status is 1 if a target is missed.
"""

import argparse
import csv
import json
import math
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import yaml
from matplotlib.figure import Figure

import lightmeta
from lightmeta.catalog import FAMILIES

ROOT = Path(__file__).parents[1]


class Benchmark(NamedTuple):
    """``arguments`` of ``lightmeta fit``, and the mean over ``seeds`` that it must reach within ``minutes``.

    The score is the return of the ``trial``, of its ``last`` episode, or of that in the ``worst`` task.
    For a model that does not act it is the ``elbo`` on the test trials.
    """

    arguments: str
    target: float
    minutes: float
    score: str = "trial"
    seeds: int = 3
    trials: int = 420


BENCHMARKS = {
    "sac": Benchmark("--config sac.yaml", -200, 3, trials=100),
    "dqn": Benchmark("--config dqn.yaml", 475, 3, trials=100),
    "ppo": Benchmark("--config ppo.yaml", 475, 3, trials=100),
    "pearl": Benchmark("--config pearl.yaml", -9, 3, "last"),
    "pearl-two-devices": Benchmark("--config pearl.yaml --trainer.devices=2", -9, 3, "last", seeds=1),
    "pearl-cheetah": Benchmark("--config pearl-cheetah.yaml", 300, 30, "worst", seeds=1, trials=40),
    "varibad": Benchmark("--config varibad.yaml", 35.5, 5),
    "varibad-wind": Benchmark("--config varibad.yaml --data.env=Wind", 45, 15, seeds=1),
    "varibad-off-policy": Benchmark("--config varibad-off-policy.yaml", 80, 30, seeds=1),
    "varibad-vae": Benchmark("--config varibad-vae.yaml", -math.inf, 5, "elbo", seeds=1),
    "rl2": Benchmark("--config rl2.yaml", 28, 10, seeds=1),
    "rl2-point-robot": Benchmark("--config rl2.yaml --data.env=PointRobot", -7, 3, "last", seeds=1),
}


def play(folder: Path, trials: int) -> tuple[np.ndarray, np.ndarray]:
    """The returns ``[trials, episodes]`` of a run's last weights, and a number for each trial's task."""
    data = yaml.safe_load((folder / "config.yaml").read_text())["data"]["init_args"]
    name = f"lightmeta/{data['env']}-v0" if data["env"] in FAMILIES else data["env"]
    envs = [gymnasium.make(name, **data["env_kwargs"] or {}) for _ in range(trials)]
    # A small finite family is covered evenly.
    finite = lightmeta.TaskDataModule(data["env"]).family.all_tasks
    rng, task_ids = np.random.default_rng(20_260_101), np.arange(trials) % len(finite or envs)
    for env, task_id in zip(envs, task_ids, strict=True):
        if env.has_wrapper_attr("set_task"):
            env.unwrapped.set_task(finite[task_id] if finite else env.unwrapped.sample_task(rng))

    agent = lightmeta.load(folder / "checkpoints/last.ckpt", seed=0, num_envs=trials)
    returns = np.zeros((trials, agent.spec.episodes_per_trial))
    for episode in returns.T:
        observations = [env.reset(seed=int(rng.integers(2**31)))[0] for env in envs]
        ended = np.zeros(trials, dtype=bool)
        while not ended.all():
            actions, rewards = agent.act(observations), np.zeros(trials)
            for row in np.flatnonzero(~ended):
                observations[row], rewards[row], terminated, truncated, _ = envs[row].step(actions[row])
                ended[row] = terminated or truncated
            agent.observe(rewards, observations, np.zeros(trials), ended)
            episode += rewards
    return returns, task_ids


def run(benchmark: Benchmark, seed: int, folder: Path) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "lightmeta", "fit", *benchmark.arguments.split()]
    start = time.perf_counter()
    subprocess.run(
        [*command, f"--seed_everything={seed}", f"--trainer.default_root_dir={folder}"], check=True
    )
    seconds = time.perf_counter() - start

    result = json.loads((folder / "result.json").read_text())
    summary = {"seed": seed, "seconds": round(seconds), "env_steps": result["env_steps"]}
    if benchmark.score == "elbo":
        curve = [(steps, -loss) for steps, loss in read_curve(folder, "val/loss")]
        return summary | {"score": round(-result["losses"]["loss"], 2), "references": {}, "curve": curve}

    returns, task_ids = play(folder, benchmark.trials)
    whole = benchmark.score == "trial"
    scores = returns.sum(1) if whole else returns[:, -1]
    by_task = [scores[task_ids == task_id].mean() for task_id in np.unique(task_ids)]
    return summary | {
        "score": round(float(min(by_task) if benchmark.score == "worst" else scores.mean()), 2),
        "returns_by_episode": returns.mean(0).round(2).tolist(),
        "references": {k: round(sum(v) if whole else v[-1], 2) for k, v in result["references"].items()},
        "curve": read_curve(folder, "val/return" if whole else f"val/return_episode_{returns.shape[1]}"),
    }


def read_curve(folder: Path, column: str) -> list[tuple[int, float]]:
    with (folder / "metrics.csv").open(newline="") as file:
        return [
            (int(row["env_steps"]), round(float(row[column]), 2))
            for row in csv.DictReader(file)
            if row[column]
        ]


def draw(name: str, runs: list[dict[str, Any]]) -> None:
    benchmark, figure = BENCHMARKS[name], Figure(figsize=(6.5, 3), layout="constrained")
    axes = figure.subplots()
    for each in runs:
        axes.plot(*np.transpose(each["curve"]), label=f"seed {each['seed']}")
    for (label, level), style in zip(runs[0]["references"].items(), ["--", "-.", ":"], strict=False):
        axes.axhline(level, color="grey", linestyle=style, linewidth=1, label=label)
    what = {"trial": "return", "elbo": "ELBO"}.get(benchmark.score, "return, last episode")
    axes.set(xlabel="environment steps", ylabel=f"validation {what}")
    axes.set_title(benchmark.arguments.removeprefix("--config "), fontsize="medium")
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
        missed |= not met
        print(
            f"{name}: {statistics.mean(scores):.2f} {scores} in at most {slowest} s; "
            f"{'meets' if met else 'MISSES'} {benchmark.target} in {benchmark.minutes} minutes",
            flush=True,
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
