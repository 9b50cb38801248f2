"""Envs that would be trained on or scored wrongly in silence."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import wrappers

import lightmeta
import toys
from lightmeta import ConfigError, TaskDataModule, TrainingError
from lightmeta.agents.base import RandomAgent
from lightmeta.envs.adapters.processes import START_METHOD
from strangers import Walkers
from support import TINY, Rows, small_data, trainer

GAINS = {"gain": {"uniform": [1, 3]}}


def play(data):
    return data.evaluation_trials(RandomAgent(data.spec))


@pytest.mark.parametrize(
    ("call", "old", "cause"),
    [
        (
            "step",
            lambda *_: (np.zeros(1), 0, False, {}),
            r"terminated, truncated, info\), as in Gymnasium, but gave 4",
        ),
        ("reset", lambda *_, **__: np.zeros(1), r"reset must return \(observation, info\).*a ndarray"),
    ],
)
def test_the_old_gym_interface_is_explained(call, old, cause):
    with pytest.raises(TrainingError, match=cause):
        play(small_data(type("Old", (toys.Constant,), {call: old})))


def test_tasks_under_other_names_are_not_taken_for_one_task():
    env = type("Wiring", (toys.Cart,), {"sample_tasks": print, "reset_task": print})
    with pytest.raises(ConfigError, match=r"sample_tasks and reset_task, and would run only one.*set_task"):
        TaskDataModule(env)
    assert TaskDataModule(env, vary=GAINS).spec.has_tasks


@pytest.mark.parametrize(
    ("own", "episodes"), [({}, 2), ({"episodes_per_trial": 1}, 1), ({"episodes_per_trial": 3}, 3)]
)
def test_an_envs_own_trial_length_holds_with_vary(own, episodes):
    assert TaskDataModule(type("Own", (toys.Cart,), own), vary=GAINS).spec.episodes_per_trial == episodes


def test_a_run_that_had_two_episodes_goes_on_with_them(monkeypatch):
    Path("tiny.yaml").write_text(TINY)
    configs = "tiny.yaml", {"data": {"env": "toys:Cart", "vary": GAINS, "test_tasks": 2}}
    first = lightmeta.fit(*configs, total_steps=30)
    monkeypatch.setattr(toys.Cart, "episodes_per_trial", 1, raising=False)
    longer = lightmeta.fit(*configs, {"data.episodes_per_trial": 2}, total_steps=60)
    assert (longer.folder, longer.result["env_steps"]) == (first.folder, 64)


class Late(toys.Toy):
    """It places its target at a reset, and pays only in its tenth step."""

    episode_steps, goal = 10, 0.0

    def reset(self, **kwargs):
        self.target = self.goal
        return super().reset(**kwargs)

    def apply(self, action):
        return self.target * (self.time == 10), False, {}


def test_a_change_of_task_that_shows_late_and_is_ignored_is_refused():
    settings = {"vary": {"goal": {"uniform": [1, 2]}}, "task_change_steps": 4}
    with pytest.raises(ConfigError, match="takes up a new goal only when it is reset"):
        TaskDataModule(Late, **settings)
    heeding = type("Heeding", (Late,), {"apply": lambda self, _: (self.goal * (self.time == 10), False, {})})
    assert TaskDataModule(heeding, **settings).task_change_steps == 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_are_refused_in_other_processes_too(wrapper):
    def make(num_envs):
        return gymnasium.vector.AsyncVectorEnv(
            [lambda: wrapper(gymnasium.make("CartPole-v1"))] * num_envs, context=START_METHOD
        )

    with pytest.raises(ConfigError, match=f"wrapped in {wrapper.__name__}"):
        TaskDataModule(make, num_envs=1)


def test_a_masked_reset_that_resets_every_row_is_refused():
    class Careless(Walkers):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    lengths = [{"length": 1}, {"length": 4}]
    data = TaskDataModule(Careless, env_kwargs={"mode": "Disabled"}, num_envs=2, test_tasks=lengths)
    with pytest.raises(TrainingError, match="also changed rows outside the mask"):
        play(data)


class Pooled(Walkers, gymnasium.Env):
    """As EnvPool's: both kinds of env at once, with its time limit in a config."""

    made = closed = 0
    episode_steps, config = None, {"max_episode_steps": 3}

    def __init__(self, num_envs):
        super().__init__(num_envs, "NextStep")
        Pooled.made += 1

    def close(self):
        Pooled.closed += 1


def test_a_run_makes_its_vector_env_once_and_finds_its_time_limit():
    Path("tiny.yaml").write_text(TINY)
    data = {"env": Pooled, "wrappers": ["gymnasium.wrappers.vector:RecordEpisodeStatistics"]}
    run = lightmeta.fit("tiny.yaml", {"data": data}, total_steps=10)
    assert (Pooled.made, Pooled.closed, run.agent().spec.episode_steps) == (1, 1, 3)


def test_the_numbers_in_info_have_validation_curves():
    data = small_data("toys:Cart")
    trainer(logger=(logger := Rows())).validate(lightmeta.SAC(data.spec), data, verbose=False)
    (row,) = logger.rows
    assert (row["val/info.motor.hot"], row["val/info.late"]) == (0.25, 7) and "val/info.note" not in row


class Slow(toys.Constant):
    episode_steps = 1000

    def apply(self, action):
        if multiprocessing.parent_process():
            Path("collecting").touch()
            time.sleep(1)
        return super().apply(action)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--data.overlap=true", "--data.workers=1"])
def test_an_envs_process_ends_with_a_killed_run(flag, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    command = ["fit", "--config=sac.yaml", "--data.env=test_env_faults:Slow", "--data.num_envs=1", flag]
    with subprocess.Popen([sys.executable, "-m", "lightmeta", *command]) as process:
        while not Path("collecting").exists() and process.poll() is None:
            time.sleep(0.1)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert children and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
