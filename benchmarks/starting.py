"""Start the default from a controller and from its logs, and print the figures of docs/controller.md.

python benchmarks/starting.py [controller] [logs] [identify] [demonstrations]
"""

import argparse
import csv
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import gymnasium
import numpy as np

import lightmeta
from lightmeta.envs.families.heater import MOST_KILOWATTS, RANGES, HeaterPID, WaterHeater

SEEDS, HEATER = 3, "lightmeta.envs.families.heater"
PLANT = {"data": {"env": "WaterHeater", "hide_reward": True, "baseline": f"{HEATER}:HeaterPID"}}
COLUMNS = {"observation": ["reading", "error"], "action": ["power"], "episode": "move"}


def write_logs(folder: Path, runs: list, moves: int = 5) -> None:
    """A file for each of ``runs``: an env, a controller, and the deviation of the noise on its actions."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for run, (env, controller, noise) in enumerate(runs):
        with (folder / f"run_{run:03}.csv").open("w", newline="", encoding="utf-8") as file:
            (writer := csv.writer(file)).writerow(["move", *COLUMNS["observation"], *COLUMNS["action"]])
            for move in range(moves):
                (observation, _), ended = env.reset(seed=int(rng.integers(2**30))), False
                controller.reset()
                while not ended:
                    power = np.clip(controller.act(observation) + rng.normal(0, noise), 0, MOST_KILOWATTS)
                    writer.writerow([move, *observation, *power])
                    observation, *_, ended, _ = env.step(power)
                writer.writerow([move, *observation, ""])


def heaters(count: int, *, beyond: bool = False) -> list[WaterHeater]:
    """With ``beyond``, one parameter of each, in turn, lies half a range to a whole one above its own."""
    rng, found = np.random.default_rng(1 + beyond), [WaterHeater() for _ in range(count)]
    for index, env in enumerate(found):
        name, (low, high) = [*RANGES.items()][index % len(RANGES)]
        env.set_task(
            env.sample_task(rng) | ({name: high + rng.uniform(0.5, 1) * (high - low)} if beyond else {})
        )
    return found


def fit(out: Path, *configs: dict, **settings: object) -> lightmeta.Run:
    with redirect_stdout(StringIO()):
        run = lightmeta.fit(
            "default.yaml", *configs, {"trainer.enable_progress_bar": False}, out=out, **settings
        )
    with (run.folder / "metrics.csv").open(encoding="utf-8") as file:
        curve = [
            f"{row['env_steps']}: {float(row['val/return']):.3g}"
            for row in csv.DictReader(file)
            if row["val/return"]
        ]
    gain = {name: round(value, 2) for name, value in run.result.get("gain_over_baseline", {}).items()}
    print(f"{out}: test {sum(run.result['returns_by_episode']):.3g}, gain {gain}\n   ", *curve, flush=True)
    return run


def controller(folder: Path) -> None:
    for seed in range(SEEDS):
        start = PLANT["data"]["baseline"]
        fit(folder / f"controller-{seed}", PLANT, init_from=start, total_steps=20_000, seed_everything=seed)


def logs(folder: Path) -> None:
    for name, noise in (("clean", 0.0), ("noisy", 0.4)):
        write_logs(folder / name, [(env, HeaterPID(), noise) for env in heaters(40)])
        data = {"data": {"path": folder / name, "columns": COLUMNS, "reward_function": f"{HEATER}:reward"}}
        for seed in range(SEEDS):
            run = fit(folder / f"{name}-{seed}", PLANT, data, total_steps=20_000, seed_everything=seed)
            if not noise:
                fit(
                    folder / f"tuned-{seed}",
                    PLANT,
                    init_from=run.checkpoint,
                    total_steps=10_000,
                    seed_everything=seed,
                )


def identify(folder: Path) -> None:
    plants = [*heaters(50), *heaters(20, beyond=True)]
    write_logs(folder / "plants", [(env, HeaterPID(), 0.0) for env in plants])
    start, data = time.perf_counter(), {"data": {"path": folder / "plants", "columns": COLUMNS}}
    rows = lightmeta.identify(PLANT, data, out=folder / "identified").result
    print(f"{time.perf_counter() - start:.0f} s")
    for name in RANGES:
        pairs = zip(plants[:50], rows, strict=False)
        truth, mean, std = np.array(
            [(env.task[name], row[f"{name}.mean"], row[f"{name}.std"]) for env, row in pairs]
        ).T
        errors = abs(mean - truth)
        print(
            f"{name}: 90% within {np.quantile(errors / truth, 0.9):.1%};",
            f"{(errors <= 2 * std).mean():.0%} covered",
        )
    flags = np.array([row["out_of_range"] for row in rows])
    print(
        f"Flagged: {flags[:50].mean():.0%} inside; beyond, by parameter, {flags[50:].reshape(-1, 4).mean(0)}"
    )


def demonstrations(folder: Path) -> None:
    """MountainCar pays only at its flag. The demonstrator pushes the way that the car rolls."""
    env, path = gymnasium.make("MountainCar-v0"), folder / "car.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        (writer := csv.writer(file)).writerow(["place", "speed", "push", "reward", "arrived"])
        for seed in range(10):
            (observation, _), arrived = env.reset(seed=seed), False
            while not arrived:
                before, push = observation, 2 * int(observation[1] > 0)
                observation, reward, arrived, *_ = env.step(push)
                writer.writerow([*before, push, reward, arrived])
    columns = {
        "observation": ["place", "speed"],
        "action": "push",
        "reward": "reward",
        "terminated": "arrived",
    }
    for name, more in (("alone", {}), ("shown", {"demonstrations": path, "columns": columns})):
        for seed in range(SEEDS):
            data = {"data": {"env": "MountainCar-v0", **more}}
            fit(folder / f"car-{name}-{seed}", data, total_steps=30_000, seed_everything=seed)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (controller, logs, identify, demonstrations)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--runs", type=Path, default=Path("runs/starting"), help="where logs and runs go")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        parts[name](options.runs)
