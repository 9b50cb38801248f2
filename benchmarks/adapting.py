"""Draw the README's picture from a trained agent.

    python benchmarks/adapting.py runs/comparison/default-full-SparsePointRobot/seed-0

It shows three fixed goals, spread over the half circle.
"""

import math
import sys
from pathlib import Path

import gymnasium
import numpy as np

import lightmeta
from learning import ROOT
from lightmeta.deploy.agent import DeployedAgent
from lightmeta.report.figures.behaviour import Trial, trajectories


def trial(agent: DeployedAgent, angle: float) -> Trial:
    env = gymnasium.make("lightmeta/SparsePointRobot-v0").unwrapped
    env.set_task(task := {"goal": [math.cos(angle), math.sin(angle)]})
    agent.reset()
    steps = []
    for episode in range(env.family.episodes_per_trial):
        (observation, _), ended = env.reset(seed=episode), False
        while not ended:
            arrival, reward, _, ended, _ = env.step(agent.act(observation))
            agent.observe(reward, arrival, False, ended)
            steps.append((observation, arrival, episode))
            observation = arrival
    return Trial(env.family.scene(task), *map(np.array, zip(*steps, strict=True)))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    agent = lightmeta.load(Path(sys.argv[1], "checkpoints", "last.ckpt"))
    figure = trajectories([trial(agent, math.pi * share) for share in (1 / 6, 1 / 2, 5 / 6)])
    figure.savefig(ROOT / "docs" / "curves" / "adapting.png", dpi=90)
