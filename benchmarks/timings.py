"""The measurements behind the speed page. Each returns the rows of one table."""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch
from xml.etree import ElementTree

import lightning
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import lightmeta
from lightmeta import cli
from lightmeta.data import driver
from lightmeta.data.collection import TrialCollector
from lightmeta.runs.configs.layers import read_file
from lightmeta.training.precision import has_bf16

Rows = list[dict[str, Any]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
UNSCORED = "--trainer.limit_val_batches=0 --trainer.limit_test_batches=0"
COMPILED = "paper/pearl-point-robot"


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


def fit(arguments: str, *, planned: bool = True) -> dict[str, Any]:
    """The result of ``lightmeta fit`` on one thread. If ``planned``, the config keeps its ratios."""
    config = read_file(arguments.split()[0].removeprefix("--config="))
    arguments += f" --planned_steps={config.content['total_steps']}" * planned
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


def updates() -> Rows:
    """Compiling can take minutes, and so is timed for one config."""
    modes = {"Eager": "--model.capture=false", "Captured": ""}
    counts = {"default": 100, "sac": 400, "dqn": 1000, "ppo": 400, "pearl": 300, "rl2": 40, "varibad": 100}
    counts |= {"rssm": 150, "paper/sac-pendulum": 200}
    if DEVICE == "cuda":
        modes["Compiled, in bf16"] = "--model.compile_losses=true --trainer.precision=bf16-mixed"
        counts = dict.fromkeys(counts, 200) | {COMPILED: 600}
    elif has_bf16():
        modes = {mode: f"{flags} --trainer.precision=32-true" for mode, flags in modes.items()}
        modes["Captured, in bf16"] = "--trainer.precision=bf16-mixed"
    rows = []
    for config, count in counts.items():
        rows.append(row := {"Config": f"`{config}.yaml`"})
        for mode, flags in modes.items():
            if "compile" in flags and config != COMPILED:
                row[mode] = ""
                continue
            torch.compiler.reset()
            fit(f"--config={config}.yaml --trainer.max_steps={count} {flags} {UNSCORED}")
            row[mode] = Laps.milliseconds_per_update()
    return rows


def agent_steps() -> Rows:
    """What replaying an agent's step saves in collection."""
    rows = []
    for config, steps in {"default": 20_000, "pearl": 1_000_000, "ppo": 200_000}.items():
        flags = f"--config={config}.yaml --total_steps={steps} {UNSCORED}"
        flags += " --model.epochs=1" if config == "ppo" else " --model.updates_per_step=0.0001"
        flags += " --data.env=Pendulum-v1" * (config == "default")
        with patch.object(driver, "frozen_agent", lambda _: None):
            eager = fit(flags)["seconds_by_phase"]["collecting"]
        replayed = fit(flags)["seconds_by_phase"]["collecting"]
        rows.append({"Config": f"`{config}.yaml`", "Eager over replayed": eager / replayed})
    return rows


def papers() -> Rows:
    """The start of PEARL's published point-robot run, which is out of a CPU's reach."""
    flags = "--model.compile_losses=true --trainer.precision=bf16-mixed --trainer.max_time=00:00:01:20"
    result = fit(f"--config={COMPILED}.yaml {flags}")
    returns = {"lightmeta": result["returns_by_episode"], **result["references"]}
    counts = {
        name.replace("_", " ").capitalize(): result[name] for name in ("env_steps", "updates", "seconds")
    }
    return [counts | {name: by_episode[-1] for name, by_episode in returns.items()}]


def batched_rows(rounds: int = 5, steps: int = 150) -> Rows:
    """An untrained policy's episodes differ most in length. The plain loop stores nothing."""
    data = lightmeta.TaskDataModule(CartPoleVectorEnv)
    agent, rows = lightmeta.PPO(data.spec, normalize_observations=True).agent(), []

    def stored(collector: TrialCollector) -> float:
        start, count = time.perf_counter(), collector.rows
        trials = collector.collect(agent, [{}] * count, [0] * count, 0, deterministic=False, refills=True)
        return int(trials["valid"].sum()) / (time.perf_counter() - start)

    @torch.no_grad()
    def loop(env: CartPoleVectorEnv) -> None:
        observation, _ = env.reset(seed=0)
        for _ in range(steps):
            action = agent.act({}, torch.from_numpy(observation), deterministic=False)
            observation, *_ = env.step(action.argmax(1).numpy())

    for count in (16, 256, 4096):
        collector = TrialCollector(data.family, data.spec, count, torch.device("cpu"), {})
        plain = partial(loop, CartPoleVectorEnv(count))
        pairs = [(stored(collector), count * steps / seconds_of(plain)) for _ in range(rounds)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        rows.append({"Rows": count, "lightmeta": ours, "Plain loop": theirs, "Ratio": ours / theirs})
    return rows
