"""Whether compare, the task estimate, changing tasks and fine-tuning do what the docs say.

    python benchmarks/adapting.py            rebuild docs/adapting.md
    python benchmarks/adapting.py CELL ...   run cells. Runs that they share, in runs/adapting/, are made once

Each cell's result is a file in benchmarks/results/adapting/.
"""

import argparse
import json
import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from learning import ROOT, read_curve
from pages import render

RESULTS = ROOT / "benchmarks" / "results" / "adapting"
PENDULUM = ["--config=default.yaml", "--data.env=Pendulum-v1", "--total_steps=50000"]
PENDULUM += ["--data.vary={g: {uniform: [2, 14]}}", "--data.hide_reward=true"]
DRONE = ["--config=default.yaml", "--config=drone.yaml"]
LAST, SEEDS = "checkpoints/last.ckpt", range(3)


def lightmeta(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "lightmeta", *arguments], check=True)


def result(folder: str) -> dict[str, Any]:
    return json.loads(Path(folder, "result.json").read_text())


def compared(out: str, *arguments: str, seeds: int = len(SEEDS)) -> dict[str, Any]:
    if not all(
        Path(out, name).exists() for name in ("comparison.json", f"told/seed-{seeds - 1}/result.json")
    ):
        lightmeta("compare", *arguments, f"--out={out}", f"--seeds={seeds}", *JOBS)
    estimates = [result(f"{out}/adaptive/seed-{seed}")["task_estimate"] for seed in range(seeds)]
    ((name, _),) = estimates[0].items()
    found = json.loads(Path(out, "comparison.json").read_text())
    return found | {"estimates": [each[name]["first_episode"] for each in estimates]}


def pendulum() -> dict[str, Any]:
    return compared("pendulum", *PENDULUM, seeds=4)


def drone() -> dict[str, Any]:
    return compared("drone", *DRONE)


def no_effect() -> dict[str, Any]:
    """The drone with one payload, and a colour that nothing reads."""
    painted = "from drone import Drone\n\n\nclass Painted(Drone):\n    colour = 0.0\n"
    Path("painted.py").write_text(painted)
    data = ["--data.env=painted:Painted", "--data.vary={colour: {uniform: [0, 1]}}"]
    return compared("no-effect", *DRONE, *data, "--total_steps=5000")


def changes() -> dict[str, Any]:
    """Seed 0 on the pendulum and on the drone, trained with changes and without, and tested with them."""
    drone()
    if not Path("pendulum/adaptive/seed-0/result.json").exists():
        pendulum()
    found = {}
    for env, config, name, steps in [("pendulum", PENDULUM, "g", 100), ("drone", DRONE, "payload", 50)]:
        flag = f"--data.task_change_steps={steps}"
        lightmeta("fit", *config, flag, f"--trainer.default_root_dir={env}-changing")
        for kind, run in {"with": f"{env}-changing", "without": f"{env}/adaptive/seed-0"}.items():
            lightmeta("test", f"--ckpt_path={run}/{LAST}", flag, f"--out={(out := f'{env}-tested-{kind}')}")
            score = sum(result(out)["returns_by_episode"])
            found[f"{env} {kind}"] = {"return": score, "errors": errors_after_changes(out, name)}
    return found


def errors_after_changes(folder: str, name: str) -> list[float]:
    """The estimate's root-mean-square error after 0, 10 and 30 steps in a new task that lasts so long."""
    columns = np.genfromtxt(Path(folder, "traces.csv"), delimiter=",", names=True, deletechars="")
    trial, task, estimate = columns["trial"], columns[f"task.{name}"], columns[f"estimate.{name}"]
    starts = 1 + np.flatnonzero((np.diff(task) != 0) & (np.diff(trial) == 0))
    starts = np.array([each for each in starts if np.sum(task[each : each + 30] == task[each]) == 30])
    return [float(np.sqrt(np.mean((estimate[starts + n - 1] - task[starts]) ** 2))) for n in (0, 10, 30)]


def fine_tuning() -> dict[str, Any]:
    """The drone with heavier payloads: from scratch, and from each seed's agent in a third of the steps."""
    drone()
    shifted, found = [*DRONE, "--data.vary={payload: {uniform: [1, 2.5]}}"], {}
    for kind, steps in {"scratch": 18_000, "tuned": 6000}.items():
        for seed in SEEDS:
            start = [f"--init_from=drone/adaptive/seed-{seed}/{LAST}"] * (kind == "tuned")
            run = [f"--seed_everything={seed}", f"--trainer.default_root_dir={kind}/{seed}"]
            lightmeta("fit", *shifted, f"--total_steps={steps}", *start, *run)
        returns = [sum(result(f"{kind}/{seed}")["returns_by_episode"]) for seed in SEEDS]
        curves = [read_curve(Path(kind, str(seed)), "val/return") for seed in SEEDS]
        found[kind] = {"steps": steps, "returns": returns, "curves": curves}
    return found


def long_flight() -> dict[str, Any]:
    """One episode of 100 trials' length: the mean errors in its second such stretch and in its last."""
    drone()
    sys.path.insert(0, ".")
    from drone import Drone

    from lightmeta import load

    errors, payloads = [], np.linspace(0.1, 1.4, 8)
    for seed in SEEDS:
        agent = load(f"drone/adaptive/seed-{seed}/{LAST}", num_envs=len(payloads))
        envs = gymnasium.vector.SyncVectorEnv([lambda each=each: Drone(each) for each in payloads])
        observation, _ = envs.reset(seed=0)
        for _ in range(8000):
            observation, reward, terminated, truncated, _ = envs.step(agent.act(observation))
            agent.observe(None, observation, terminated, truncated)
            errors.append([-reward.mean(), np.abs(agent.task_estimate["payload"]["mean"] - payloads).mean()])
    by_trial = np.reshape(errors, (len(SEEDS), 100, 80, 2)).mean((0, 2))
    return {"early": by_trial[1].tolist(), "late": by_trial[-1].tolist()}


CELLS = {cell.__name__: cell for cell in (pendulum, drone, no_effect, changes, fine_tuning, long_flight)}
JOBS: list[str] = []


def pages() -> dict[Path, str]:
    results = {name: json.loads((RESULTS / f"{name}.json").read_text()) for name in CELLS}
    text = render("adapting.md.jinja", results)
    return {ROOT / "docs" / "adapting.md": re.sub(r"(?<=[ (])-(?=\d)", "−", text)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cells", nargs="*", metavar="CELL", help=f"any of: {', '.join(CELLS)}")
    parser.add_argument("--jobs", type=int, help="The runs of a comparison that train at once.")
    options = parser.parse_args()
    JOBS.extend([f"--jobs={options.jobs}"] if options.jobs else [])
    for path, text in ({} if options.cells else pages()).items():
        path.write_text(text, encoding="utf-8")
    for name in options.cells:
        (folder := Path("runs", "adapting")).mkdir(parents=True, exist_ok=True)
        tutorial = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
        for language, file in {"python": "drone.py", "yaml": "drone.yaml"}.items():
            (folder / file).write_text(re.findall(f"```{language}\n(.*?)```", tutorial, re.DOTALL)[0])
        with chdir(folder):
            found = CELLS[name]()
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{name}.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
