"""Logs of Meta-World's scripted policies, on the training tasks alone."""

from pathlib import Path
from typing import Any

import numpy as np

# Without noise, the logs would not show how to recover from a slip.
NOISE = 0.2
COLUMNS = "obs", "actions", "rewards", "next_obs", "terminals", "timeouts"


def episode(env: Any, rng: np.random.Generator) -> list[tuple]:
    """Its steps, each with the ``COLUMNS``."""
    observation, steps, ended = env.reset()[0], [], False
    while not ended:
        action = (env.scripted_action(observation) + NOISE * rng.normal(size=4)).clip(-1, 1)
        following, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action, reward, following, terminated, truncated))
        observation, ended = following, terminated or truncated
    return steps


def demonstrate(env: Any, folder: Path, seed: int) -> None:
    """Write one trial of each of ``env``'s training tasks."""
    rng = np.random.default_rng(seed)
    env.reset(seed=seed)
    for number, task in enumerate(env.split_tasks["train"]):
        env.set_task(task)
        steps = [step for _ in range(env.episodes_per_trial) for step in episode(env, rng)]
        (own := folder / f"{number:04}").mkdir(parents=True, exist_ok=True)
        for name, column in zip(COLUMNS, zip(*steps, strict=True), strict=True):
            np.save(own / f"{name}.npy", np.array(column))
