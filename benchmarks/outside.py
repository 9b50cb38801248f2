"""Outside envs: what the cap costs, and the speed of a vector env.

    python benchmarks/outside.py cap | vector

Each prints its table of docs/benchmarks.md. Both need a quiet machine.
"""

import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import lightmeta
from lightmeta.callbacks import StepBudget
from lightmeta.data.collection import TrialCollector
from rendering import markdown_table

Rows = list[dict[str, Any]]
FOLDER = Path("runs/benchmarks/outside")
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def fit(name: str, *arguments: str) -> dict[str, Any]:
    """A fresh run's ``result.json``, with the peak memory of all runs so far."""
    folder = FOLDER / f"{name}-{time.time_ns()}"
    command = [sys.executable, "-m", "lightmeta", "fit", *arguments, f"--trainer.default_root_dir={folder}"]
    subprocess.run(command, check=True, capture_output=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    return json.loads((folder / "result.json").read_text(encoding="utf-8")) | {"MiB": peak}


def cap() -> Rows:
    """The low cap runs first, so a rise in the peak is the high one's."""
    rows = []
    for config, steps in {"rl2": 30_000, "default": 5000}.items():
        flags = [f"--config={config}.yaml", "--data.env=Blackjack-v1", f"--total_steps={steps}"]
        low, high = (fit(config, *flags, f"--data.episode_steps={limit}") for limit in (20, 1000))
        rows.append(
            {
                "Config": f"`{config}.yaml`",
                "Steps": steps,
                "Seconds, cap 20": low["seconds"],
                "Seconds, cap 1,000": high["seconds"],
                "Ratio": high["seconds"] / low["seconds"],
                "Ratio of peak memory": high["MiB"] / low["MiB"],
            }
        )
    return rows


def plain_loop(model: lightmeta.PPO, envs: int, steps: int = 500) -> float:
    """Steps a second of the simulator under the same policy, storing nothing."""
    env, agent = CartPoleVectorEnv(envs), model.agent()
    start = time.perf_counter()
    observation, _ = env.reset(seed=0)
    with torch.no_grad():
        for _ in range(steps):
            action = agent.act({}, torch.from_numpy(observation), deterministic=False)
            observation, *_ = env.step(action.argmax(1).numpy())
    return envs * steps / (time.perf_counter() - start)


def adapter(model: lightmeta.PPO, collector: TrialCollector) -> float:
    """Stored steps a second. Those of idle rows do not count."""
    start, rows = time.perf_counter(), collector.rows
    trials = collector.collect(model.agent(), [{}] * rows, [0] * rows, 0, deterministic=False)
    return int(trials["valid"].sum()) / (time.perf_counter() - start)


def vector(rounds: int = 7) -> Rows:
    torch.set_num_threads(1)
    lightning.seed_everything(0)
    data = lightmeta.TaskDataModule(CartPoleVectorEnv, num_envs=16)
    settings = {"epochs": 8, "batch_size": 256, "max_grad_norm": 0.5, "learning_rate_decay_steps": 200_000}
    untrained, trained = (
        lightmeta.PPO(data.spec, normalize_observations=True, normalize_returns=True, **settings)
        for _ in range(2)
    )
    trainer = lightning.Trainer(max_epochs=-1, limit_val_batches=0, callbacks=[StepBudget(200_000)], **QUIET)
    trainer.fit(trained, data)
    trainer.test(trained, data)
    rows = []
    for name, model, envs in [
        *(("trained", trained, n) for n in (16, 256, 4096)),
        ("untrained", untrained, 4096),
    ]:
        collector = TrialCollector(data.family, data.spec, envs, torch.device("cpu"), {})
        pairs = [(adapter(model, collector), plain_loop(model, envs)) for _ in range(rounds)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        rows.append(
            {"Policy": name, "Rows": envs, "lightmeta": ours, "Plain loop": theirs, "Ratio": ours / theirs}
        )
    return rows


if __name__ == "__main__":
    print(markdown_table({"cap": cap, "vector": vector}[sys.argv[1]]()))
