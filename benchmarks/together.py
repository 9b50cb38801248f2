"""What running things at the same time gains: several seeds, and an env beside the updates."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from gymnasium.envs.classic_control import PendulumEnv

from lightmeta.training.capture import GraphedUpdate
from timings import DEVICE, UNSCORED, Laps, Rows, fit, seconds_of

SEEDS = 10 if DEVICE == "cuda" else 8
SHORT = f"--config=predictive-sac.yaml --model.warmup_steps=2000 --trainer.max_steps=150 {UNSCORED}"


def _command(flags: str) -> tuple[float, float]:
    """Its seconds, and the mean over its runs of the last test episode's return."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lightmeta", "fit", *flags.split()]
        seconds = seconds_of(
            lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=folder)
        )
        results = [json.loads(path.read_bytes()) for path in Path(folder).rglob("result.json")]
    return seconds, fmean(result["returns_by_episode"][-1] for result in results)


def seeds() -> Rows:
    """Whole commands, start-up and test included."""
    steps = 50_000 if DEVICE == "cuda" else 3000
    one, _ = _command(run := f"--config=default.yaml --total_steps={steps}")
    many, earned = _command(f"{run} --seeds={SEEDS} --jobs={min(SEEDS, os.cpu_count())}")
    times = {"One seed": one, f"{SEEDS} seeds": many, "Ratio": many / one}
    if DEVICE == "cpu":
        with ThreadPoolExecutor() as pool:
            pair = max(seconds for seconds, _ in pool.map(_command, [run] * 2))
        times["That of separate commands, in pairs"] = SEEDS / 2 * pair / one
    return [{"Steps": steps, **times, "Their mean return": earned}]


def _streams(rounds: int = 200) -> float:
    """Milliseconds for one update of each of ``SEEDS`` methods, whose graphs have a stream each."""
    updates, seconds, call = {}, [], GraphedUpdate.__call__

    def replay_all() -> None:
        for update, stream in [*updates.items()] * rounds:
            with torch.cuda.stream(stream):
                call(update)

    def nesting(update: GraphedUpdate) -> Any:
        """A graph's memory lasts as long as its fit, so each fit starts the next from within."""
        if update.replays and len(updates) < SEEDS and update not in updates:
            updates[update] = torch.cuda.Stream()
            fit(run) if len(updates) < SEEDS else seconds.append(seconds_of(replay_all))
        return call(update)

    with patch.object(GraphedUpdate, "__call__", nesting):
        fit(run := f"{SHORT} --trainer.max_steps=6")
    return 1000 * seconds[0] / rounds


def shared_updates() -> Rows:
    """A batch that many times as large does a seed axis's arithmetic in as few kernels, and so bounds it."""

    def per_update(times: int) -> float:
        fit(f"{SHORT} --model.batch_size={1024 * times} --model.learned_steps={256 * times}")
        return Laps.milliseconds_per_update()

    count = SEEDS if DEVICE == "cuda" else SEEDS // 2
    one = per_update(1)
    ways = {"One seed": one, f"{count} seeds on an axis, at best": per_update(count)}
    if DEVICE == "cuda":
        ways[f"{count} graphs in one process, each on a stream"] = _streams()
    return [{"Updates of": name, "Milliseconds": each, "Ratio": each / one} for name, each in ways.items()]


class SlowPendulum(PendulumEnv):
    """Each step waits for ``seconds``, or keeps a core busy for as long."""

    episode_steps = 200

    def __init__(self, seconds: float, waits: bool) -> None:
        super().__init__()
        self.seconds, self.waits = seconds, waits

    def step(self, action: Any) -> Any:
        end = time.perf_counter() + self.seconds
        while (left := end - time.perf_counter()) > 0:
            if self.waits:
                time.sleep(left)
        return super().step(action)


def overlap(steps: int = 24_000) -> Rows:
    run = f"--config=predictive-sac.yaml --data.env=together:SlowPendulum --total_steps={steps} {UNSCORED}"
    run += " --data.steps_per_batch=800 --model.warmup_steps=0 --model.updates_per_step=0.04"

    def timed(seconds: float, waits: bool, overlaps: bool) -> dict[str, Any]:
        env = f"--data.env_kwargs.seconds={seconds:.6f} --data.env_kwargs.waits={waits}"
        return fit(f"{run} {env} --data.overlap={overlaps}")

    rows, phases = [], timed(0, False, False)["seconds_by_phase"]
    seconds = max(0, phases["updating"] - phases["collecting"]) / steps
    for name, waits in {"computes": False, "waits": True}.items():
        turns, both = timed(seconds, waits, False), timed(seconds, waits, True)
        row = {name.title(): turns["seconds_by_phase"][name] for name in ("collecting", "updating")}
        row |= {"Taking turns": turns["seconds"], "Overlapping": both["seconds"]}
        row |= {"Updating, then": both["seconds_by_phase"]["updating"]}
        rows.append({"The env": name, **row, "Ratio": turns["seconds"] / both["seconds"]})
    return rows
