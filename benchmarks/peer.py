"""sb3-contrib's RecurrentPPO, with a fair chance at a family.

It sees a trial as one episode, reads the last action and reward and the start of each episode, and has its
observations and returns normalised. It is tested on the same tasks as lightmeta, greedily.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import lightmeta
from lightmeta.envs.batched import BatchedFamily

SETTINGS = {
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 512,
    "learning_rate": 2e-3,
    "gamma": 0.97,
    "gae_lambda": 0.8,
}
ENVS, TEST_TRIALS = 16, 1000


class Trial(gymnasium.Env):
    """Several episodes of one task. With ``tasks``, it plays those in turn."""

    def __init__(self, data: lightmeta.TaskDataModule, tasks: Sequence[Any] | None) -> None:
        family = data.family
        self.env = family.single_env(None) if isinstance(family, BatchedFamily) else family.make()
        self.data, self.tasks, self.played, self.action_space = data, tasks, 0, self.env.action_space
        size = spaces.flatdim(self.env.observation_space) + spaces.flatdim(self.action_space) + 2
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))

    def _seen(self, observation: Any, starts: bool, action: Any = None, reward: float = 0.0) -> np.ndarray:
        last = (
            np.zeros(spaces.flatdim(self.action_space))
            if action is None
            else spaces.flatten(self.action_space, action)
        )
        return np.concatenate(
            [spaces.flatten(self.env.observation_space, observation), last, [reward, starts]],
            dtype=np.float32,
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        task = (
            self.tasks[self.played % len(self.tasks)] if self.tasks else self.data.sample_task(self.np_random)
        )
        if task:
            self.env.get_wrapper_attr("set_task")(task)
        self.played, self.returns = self.played + 1, [0.0]
        return self._seen(self.env.reset(seed=int(self.np_random.integers(2**31)))[0], True), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self.returns[-1] += float(reward)
        if starts := (terminated or truncated) and len(self.returns) < self.data.spec.episodes_per_trial:
            self.returns.append(0.0)
            observation, terminated, truncated = self.env.reset()[0], False, False
        return self._seen(observation, starts, action, reward), reward, terminated, truncated, {}


def training_envs(data: lightmeta.TaskDataModule, count: int) -> VecNormalize:
    known = data.tasks["train"]
    makers = [partial(Trial, data, known and known[row:] + known[:row]) for row in range(count)]
    return VecNormalize(DummyVecEnv(makers), gamma=SETTINGS["gamma"])


def train_and_test(settings: dict[str, Any], steps: int, seed: int) -> dict[str, Any]:
    """What a run's ``result.json`` would say of its cost and its test."""
    torch.set_num_threads(1)
    data = lightmeta.TaskDataModule(**settings)
    envs = training_envs(data, ENVS)
    model = RecurrentPPO(
        "MlpLstmPolicy", envs, policy_kwargs={"lstm_hidden_size": 64}, seed=seed, device="cpu", **SETTINGS
    )
    start = time.perf_counter()
    model.learn(steps)
    cost = {"env_steps": model.num_timesteps, "seconds": time.perf_counter() - start}

    tasks = data.tasks["test"][:TEST_TRIALS]
    trials = [Trial(data, [task]) for task in tasks * -(-100 // len(tasks))]
    observations = np.array([trial.reset(seed=row)[0] for row, trial in enumerate(trials)])
    state, over = None, np.zeros(len(trials), dtype=bool)
    while not over.all():
        actions, state = model.predict(envs.normalize_obs(observations), state, deterministic=True)
        for row in np.flatnonzero(~over):
            observations[row], _, terminated, truncated, _ = trials[row].step(actions[row])
            over[row] = terminated or truncated
    references = {name: each.returns.mean(0).tolist() for name, each in data.reference_scores().items()}
    returns = np.mean([trial.returns for trial in trials], 0).tolist()
    return cost | {"returns_by_episode": returns, "references": references, "test_trials": len(trials)}
