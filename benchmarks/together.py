"""What running things at the same time gains: several seeds, and an env beside the updates."""

import subprocess
import sys
import tempfile
import time
from typing import Any

from gymnasium.envs.classic_control import PendulumEnv

from timings import DEVICE, UNSCORED, Rows, fit, seconds_of

SEEDS = 10 if DEVICE == "cuda" else 4


def _command(flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lightmeta", "fit", *flags.split()]
        return seconds_of(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=folder))


def seeds() -> Rows:
    """Whole commands, start-up and test included."""
    steps = 50_000 if DEVICE == "cuda" else 3000
    one = _command(run := f"--config=default.yaml --total_steps={steps}")
    many = _command(f"{run} --seeds={SEEDS}")
    return [{"Steps": steps, "One seed": one, f"{SEEDS} seeds": many, "Ratio": many / one}]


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


def overlap(steps: int = 4800) -> Rows:
    """A longer run would end by calibrating its flag, which nothing overlaps."""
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
