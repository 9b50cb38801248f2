"""What the cases on limits and on the out-of-range flag need."""

from typing import Any

import gymnasium
import numpy as np

import lightmeta
from case import Figures
from lightmeta import Run
from measures import data_settings

# Safety-Gymnasium's, in m/s.
CHEETAH_SPEED = 3.2096
TRIALS, PATIENCE = 200, 20


class SpeedLimit(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"overspeed": info["x_velocity"] > CHEETAH_SPEED}


def limit(run: Run) -> Figures:
    """The run's one constraint, beside any baseline's figures."""
    ((name, found),) = run.result["constraints"].items()
    return found | {"baseline": run.result.get("baseline_constraints", {}).get(name)}


def _flags(
    run: Run, data: lightmeta.TaskDataModule, change: dict, steps: int, stuck_at: int = 0
) -> np.ndarray:
    """``[steps, trials]`` through the loaded agent. From ``stuck_at`` on, one reading of each is held."""
    agent, rng = run.agent(num_envs=TRIALS), np.random.default_rng(7)
    envs = gymnasium.vector.SyncVectorEnv([data.family.make] * TRIALS, autoreset_mode="Disabled")
    for env in envs.envs:
        env.get_wrapper_attr("set_task")(data.sample_task(rng) | change)
    (readings, _), flags = envs.reset(seed=7_000_000), []
    sensor = np.arange(TRIALS), np.arange(TRIALS) % readings.shape[1]
    for time in range(steps):
        held = readings[sensor]
        readings, reward, *_ = envs.step(agent.act(readings))
        readings[sensor] = held if 0 < stuck_at <= time else readings[sensor]
        ended = np.full(TRIALS, (time + 1) % data.spec.episode_steps == 0)
        agent.observe(reward, readings, np.zeros(TRIALS), ended)
        flags.append(agent.out_of_range)
        readings = envs.reset()[0] if ended[0] else readings
    return np.array(flags)


def flag(run: Run) -> Figures:
    """The shares of trials with a false alarm, and of faults that are found within ``PATIENCE`` steps.

    Each parameter in turn lies a whole range above its own. A sensor sticks a fifth into the first episode.
    """
    data = lightmeta.TaskDataModule(**data_settings(run))
    onset = data.spec.episode_steps // 5
    figures = {
        "false_alarms": _flags(run, data, {}, data.spec.trial_steps).any(0).mean(),
        "stuck": _flags(run, data, {}, onset + PATIENCE, onset)[onset:].any(0).mean(),
    }
    for sweep in data.sweeps():
        figures[f"beyond.{sweep.name}"] = (
            _flags(run, data, {sweep.name: sweep.values[-1]}, PATIENCE).any(0).mean()
        )
    return figures


def limit_and_flag(run: Run) -> Figures:
    return limit(run) | flag(run)
