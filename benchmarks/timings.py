"""The measurements behind the speed page. Each returns the rows of one table."""

import contextlib
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar
from xml.etree import ElementTree

import gymnasium
import lightning
import torch

import lightmeta
from lightmeta import cli
from lightmeta.catalog import shipped_configs
from lightmeta.data.collection import TrialCollector
from lightmeta.nn import GRUMemory
from lightmeta.runs.configs.layers import read_file

Rows = list[dict[str, Any]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNSCORED = "--trainer.limit_val_batches=0 --trainer.limit_test_batches=0"


class Laps(lightning.Callback):
    """Notes each training step's updates and collected steps, and the seconds that each took."""

    laps: ClassVar[list[dict[str, float]]] = []

    def on_train_start(self, *_: Any) -> None:
        self.laps.clear()

    def on_train_batch_end(self, trainer: lightning.Trainer, method: Any, *_: Any) -> None:
        self.laps.append({"updates": method.updates, "steps": method.env_steps, **method.seconds_by_phase})

    @classmethod
    def milliseconds_per_update(cls) -> float:
        """Taking in fresh trials counts. The steps up to the first updates, which warm up, do not."""
        first, last = next(lap for lap in cls.laps if lap["updates"] > 5), cls.laps[-1]
        return 1000 * (last["updating"] - first["updating"]) / (last["updates"] - first["updates"])


def fit(arguments: str) -> dict[str, Any]:
    """The ``result.json`` of ``lightmeta fit``, on one thread, with the config's own ratios and batches."""
    config = read_file(arguments.split()[0].removeprefix("--config="))
    arguments += f" --planned_steps={config.content['total_steps']}"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        fixed = [
            "--cpu_threads=1",
            f"--trainer.default_root_dir={folder}",
            "--trainer.callbacks+=timings.Laps",
        ]
        cli.main(["fit", *arguments.split(), *fixed])
        return json.loads(Path(folder, "result.json").read_text())


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def gpu_tests() -> Rows:
    """Stops the benchmark if one fails."""
    root, workers = Path(__file__).parents[1], min(8, os.cpu_count())
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-qm", "gpu", f"-n{workers}", f"--junitxml={report}"]
        subprocess.run(command, cwd=root, check=True)
        counts = ElementTree.parse(report).find("testsuite").attrib
    return [{"Passed": int(counts["tests"]) - int(counts["skipped"]), "Skipped": int(counts["skipped"])}]


def beside_peer() -> Rows:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import DQN, PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env

    import peer

    def sac(width: int, steps: int, flags: str = "") -> tuple[str, Any, int]:
        ours = f"--config=paper/sac-pendulum.yaml --model.hidden_sizes=[{width},{width}]"
        layers = {"net_arch": [width, width]}
        theirs = SAC("MlpPolicy", "Pendulum-v1", learning_starts=200, policy_kwargs=layers, device=DEVICE)
        return f"{ours} --model.warmup_steps=200 {flags}", theirs, steps

    raw = "--model.normalize_observations=false --model.normalize_returns=false"
    ppo = {"n_steps": 256, "batch_size": 256, "n_epochs": 8, "learning_rate": 1e-3, "ent_coef": 0.01}
    dqn = {"batch_size": 128, "learning_starts": 2000, "train_freq": 1, "gradient_steps": 2}
    # One memory of 64 under both heads, in batches of 128 trials of 51 steps.
    recall = lightmeta.TaskDataModule("popgym:popgym-RepeatPreviousEasy-v0")
    memory = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False, "net_arch": [64, 64]}
    recurrent = {"n_steps": 51, "n_epochs": 2, "batch_size": 32 * 51, "policy_kwargs": memory}
    cases = {
        "SAC, 256×2, batch 256, one env": sac(256, 2000),
        "SAC, 64×2, batch 256, one env": sac(64, 3000),
        "PPO, 64×2, 8 epochs, batch 256, 16 envs": (
            f"--config=ppo.yaml {raw}",
            PPO("MlpPolicy", make_vec_env("CartPole-v1", 16), **ppo, device=DEVICE),
            25 * 4096,
        ),
        "DQN, 64×2, batch 128, an update every 4 steps, 8 envs": (
            f"--config=dqn.yaml {raw} --model.updates_per_step=0.25 --model.critic=null "
            "--model.max_grad_norm=10",
            DQN("MlpPolicy", make_vec_env("CartPole-v1", 8), **dqn, learning_rate=1e-3, device=DEVICE),
            30_000,
        ),
        "RL² and RecurrentPPO, 2 epochs, 128 envs": (
            f"--config=rl2.yaml --data.env={recall.env} --model.batch_size={32 * 51}",
            RecurrentPPO("MlpLstmPolicy", peer.training_envs(recall, 128), **recurrent, device=DEVICE),
            20 * 128 * 51,
        ),
    }
    if DEVICE == "cuda":
        cases = {
            "SAC, 256×2, batch 256, one env": sac(256, 1500),
            "The same, with `overlap`": sac(256, 1500, "--data.overlap=true"),
        }
    rows = []
    for name, (arguments, model, steps) in cases.items():
        # On a GPU so few steps would be over in a second or two.
        result = fit(f"{arguments} --total_steps={steps * (10 if DEVICE == 'cuda' else 1)} {UNSCORED}")
        ours, theirs = (
            result["env_steps"] / result["seconds"],
            steps / seconds_of(partial(model.learn, steps)),
        )
        rates = {"lightmeta": ours, "Stable-Baselines3": theirs, "Ratio": ours / theirs}
        collecting = result["seconds_by_phase"]["collecting"] / result["seconds"]
        rows.append({"Method": name, **rates, "lightmeta's time in collection": f"{collecting:.0%}"})
    return rows


def phases() -> Rows:
    rows = []
    for config, steps in {"sac": 4000, "pearl": 300_000, "varibad": 500_000, "rssm": 4000}.items():
        result = fit(f"--config={config}.yaml --total_steps={steps} --trainer.limit_test_batches=0")
        shares = {
            name.title(): f"{part / result['seconds']:.0%}"
            for name, part in result["seconds_by_phase"].items()
        }
        rate = result["env_steps"] / result["seconds"]
        rows.append({"Config": f"`{config}.yaml`", "Steps": result["env_steps"], "Steps/s": rate, **shares})
    return rows


def updates() -> Rows:
    """Compiling can take minutes, and so is timed for few configs."""
    on_gpu = DEVICE == "cuda"
    modes = {"Eager": "--model.capture=false", "Captured": "", "Compiled": "--model.compile_losses=true"}
    if on_gpu:
        modes["Compiled"] += " --trainer.precision=bf16-mixed"
    counts = {"sac": 400, "dqn": 1000, "iqn": 200, "ppo": 400, "pearl": 300, "rl2": 40, "varibad": 100}
    counts |= {"varibad-off-policy": 300, "rssm": 100, "predictive-sac": 150, "paper/sac-pendulum": 200}
    compiled = ["paper/pearl-point-robot"] if on_gpu else ["sac", "predictive-sac"]
    if on_gpu:
        counts = dict.fromkeys(
            ["pearl", "rl2", "varibad", "rssm", "predictive-sac", "paper/sac-pendulum"], 200
        )
        counts["paper/pearl-point-robot"] = 600
    rows = []
    for config, count in counts.items():
        rows.append(row := {"Config": f"`{config}.yaml`"})
        for mode, flags in modes.items():
            if mode == "Compiled" and config not in compiled:
                row[mode] = ""
                continue
            torch.compiler.reset()
            fit(f"--config={config}.yaml --trainer.max_steps={count} {flags} {UNSCORED}")
            row[mode] = Laps.milliseconds_per_update()
    return rows


def recurrence(rounds: int = 30) -> Rows:
    """A pass forwards and backwards, by the GRU's own gradient and by autograd's."""
    rows = []
    for trials, steps, size in [(32, 60, 64), (16, 120, 32), (4, 400, 64)]:
        memory, inputs = (
            GRUMemory(size=size).built(size, steps),
            torch.randn(trials, steps, size).requires_grad_(),
        )
        passes = {"lightmeta": memory, "`nn.GRU`": lambda inputs, gru=memory.gru: gru(inputs)[0]}
        times = {name: [] for name in passes}
        for name, forward in [*passes.items()] * rounds:
            times[name].append(1000 * seconds_of(lambda: forward(inputs).sum().backward()))  # noqa: B023
        ours, theirs = map(statistics.median, times.values())
        rows.append(
            {
                "Trials × steps × width": f"{trials} × {steps} × {size}",
                "lightmeta": ours,
                "`nn.GRU`": theirs,
                "Ratio": theirs / ours,
            }
        )
    return rows


def papers() -> Rows:
    """The start of PEARL's published point-robot run, which is out of a CPU's reach."""
    flags = "--model.compile_losses=true --trainer.precision=bf16-mixed --trainer.max_time=00:00:01:20"
    result = fit(f"--config=paper/pearl-point-robot.yaml {flags}")
    returns = {"lightmeta": result["returns_by_episode"], **result["references"]}
    counts = {
        name.replace("_", " ").capitalize(): result[name] for name in ("env_steps", "updates", "seconds")
    }
    return [counts | {name: by_episode[-1] for name, by_episode in returns.items()}]


def full_runs() -> Rows:
    """What each paper's run would take without evaluation, at the pace of its start."""
    rows = []
    for name in sorted(each for each in shipped_configs() if re.match("paper/(pearl|varibad)", each)):
        config = read_file(name)
        steps, model = config.content["total_steps"], config.content["model"]["init_args"]
        ratio = model.get("updates_per_step")
        # PEARL's updates are so large that capturing saves nothing, and a few suffice.
        end = "--trainer.max_steps=24 --model.capture=false" if ratio else "--total_steps=40000"
        fit(f"--config={name} --model.warmup_steps=0 {end} {UNSCORED}")
        last = Laps.laps[-1]
        updates = (
            ratio * (steps - model["warmup_steps"]) if ratio else steps * last["updates"] / last["steps"]
        )
        pace = 1000 * last["updating"] / last["updates"] if ratio else Laps.milliseconds_per_update()
        hours = (steps * last["collecting"] / last["steps"] + updates * pace / 1000) / 3600
        cost = {"Updates": int(float(f"{updates:.2g}")), "ms per update": pace, "Hours": hours}
        rows.append({"Config": f"`{name}`", "Env steps": steps, **cost})
    return rows


def scaling() -> Rows:
    def per_update(stored: int, tasks: int) -> float:
        replay = f"--model.warmup_steps={stored} --model.replay_capacity={stored} --data.train_tasks={tasks}"
        fit(f"--config=pearl.yaml {replay} --total_steps={stored + 20_000} {UNSCORED}")
        return Laps.milliseconds_per_update()

    def per_batch(config: str, steps: int, envs: int) -> float:
        fit(f"--config={config} --data.num_envs={envs} --total_steps={6 * steps * envs} {UNSCORED}")
        last_laps = {lap["steps"]: lap["collecting"] for lap in Laps.laps}
        totals = list(last_laps.values())
        return 1000 * statistics.median(after - before for before, after in pairwise(totals))

    usual = per_update(360_000, 100)
    point, pendulum = (
        "rl2.yaml --data.env=PointRobot --model.epochs=1",
        "ppo.yaml --data.env=Pendulum-v1 --model.epochs=1",
    )
    pairs = {
        "A PEARL update, with 360,000 steps in replay": (usual, per_update(3_600_000, 100)),
        "A PEARL update, with 100 tasks": (usual, per_update(360_000, 1000)),
        "RL² collecting from 64 point robots": (per_batch(point, 60, 64), per_batch(point, 60, 640)),
        "PPO collecting from 16 Pendulums": (per_batch(pendulum, 200, 16), per_batch(pendulum, 200, 160)),
    }
    return [
        {"What": name, "As named": small, "Ten times as many": large, "Ratio": large / small}
        for name, (small, large) in pairs.items()
    ]


def simulators(envs: int = 16, rounds: int = 7) -> Rows:
    data = lightmeta.TaskDataModule("CheetahVel", test_tasks=envs, test_trials=envs)
    agent, steps = lightmeta.SAC(data.spec, hidden_sizes=[64, 64]).agent(), data.spec.trial_steps
    collector = TrialCollector(data.family, data.spec, envs, torch.device("cpu"), data.tasks["test"][0])
    peer = gymnasium.make_vec("HalfCheetah-v5", envs, "sync")
    peer.reset(seed=0)
    works = (
        lambda: collector.collect(agent, data.tasks["test"], range(envs), 0, deterministic=False),
        lambda: [peer.step(peer.action_space.sample()) for _ in range(steps)],
    )
    seconds = zip(*([seconds_of(work) for work in works] for _ in range(rounds)), strict=True)
    ours, theirs = (envs * steps / statistics.median(each) for each in seconds)
    return [
        {"lightmeta, 64×2 policy": ours, "`SyncVectorEnv`, random actions": theirs, "Ratio": ours / theirs}
    ]


def start_up() -> Rows:
    def seconds(*arguments: str) -> float:
        command = [sys.executable, *arguments]
        return min(
            seconds_of(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(2)
        )

    return [
        {
            "`lightmeta --help`": seconds("-m", "lightmeta", "--help"),
            "`lightmeta fit --print_config`": seconds(
                "-m", "lightmeta", "fit", "--config=sac.yaml", "--print_config"
            ),
            "Importing Lightning and TorchRL": seconds("-c", "import lightning, torchrl.collectors"),
            "Importing Stable-Baselines3": seconds("-c", "import stable_baselines3"),
        }
    ]
