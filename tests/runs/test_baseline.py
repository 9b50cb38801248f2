"""The user's own controller, scored beside the agent."""

import csv
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import lightmeta
from lightmeta import ConfigError, TaskDataModule
from lightmeta.report.baseline import Contest

PLANT = """
import gymnasium
import numpy as np


class Tank(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space, episode_steps = gymnasium.spaces.Box(0, 40, (1,)), 3

    def __init__(self, leak=1.0):
        self.leak = leak

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.uniform(10, 20)
        return np.float32([self.wanted, self.leak]), {}

    def step(self, action):
        miss = abs(action[0] - self.wanted - self.leak)
        return np.float32([self.wanted, self.leak]), -miss, False, False, {"miss": miss}


def plain(observation):
    return observation[:1]


def exact(observation):
    return [observation.sum()]


class Creeping:
    steps = 0

    def act(self, observation):
        self.steps += 1
        return observation.sum() + self.steps


class Resetting(Creeping):
    def reset(self):
        self.steps = 10


class Needy(Creeping):
    def __init__(self, gain):
        pass


def crashing(observation):
    return observation[7]


def wide(observation):
    return observation


def undefined(observation):
    return [np.nan]
"""
DATA = {"env": "tank:Tank", "vary": {"leak": {"uniform": [1, 2]}}, "test_tasks": 8, "val_tasks": 2}
DATA |= {"test_trials": 8, "val_trials": 2}
QUICK = {"model.head_steps": 0, "model.batch_size": 16, "total_steps": 30}


@pytest.fixture(autouse=True)
def plant():
    Path("tank.py").write_text(PLANT)


def returns(baseline, **settings):
    data = TaskDataModule(**DATA | settings, baseline=baseline)
    return data.reference_scores()["baseline"].returns.numpy(), data


@pytest.mark.parametrize("settings", [{}, {"show_task": True}, {"hide": [1]}, {"num_envs": 3}])
def test_it_reads_and_gives_the_envs_own_values_whatever_the_agent_sees(settings):
    assert returns("tank:exact", **settings)[0] == pytest.approx(np.zeros((8, 2)), abs=1e-4)
    found, data = returns("tank:plain", **settings)
    assert found[:, 0] == pytest.approx([-3 * task["leak"] for task in data.tasks["test"]], abs=1e-4)


@pytest.mark.parametrize(("name", "expected"), [("Creeping", -6), ("Resetting", -36)])
def test_each_row_has_an_instance_that_starts_anew_with_each_episode(name, expected):
    assert returns(f"tank:{name}")[0] == pytest.approx(np.full((8, 2), expected), abs=1e-3)


def test_it_may_choose_and_be_given_as_a_function():
    def lean(observation):
        return int(observation[2] + 0.5 * observation[3] > 0)

    data = TaskDataModule("CartPole-v1", baseline=lean, episode_steps=60, test_trials=3)
    assert isinstance(data.family.action_space, gymnasium.spaces.Discrete)
    assert data.reference_scores()["baseline"].returns.flatten().tolist() == [60] * 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("PID", "as module:Name"),
        ("nowhere:PID", "cannot be loaded"),
        ("tank:PID", "no such class or function"),
        ("tank:Tank", "without a method act"),
        ("tank:Needy", "cannot be made without arguments"),
        ("tank:crashing", r"failed to act. IndexError.*tank.py, line"),
        ("tank:wide", r"no action of this env.*shape \(1,\)"),
        ("tank:undefined", "gave a NaN"),
    ],
)
def test_a_faulty_one_is_named_before_training(name, message):
    with pytest.raises(ConfigError, match=message):
        lightmeta.fit("default.yaml", {"data": DATA | {"baseline": name}}, QUICK, out="run")
    assert not Path("run/checkpoints").exists()


def test_a_fit_ends_with_the_verdict_and_learns_what_it_would_without(capsys):
    alone = lightmeta.fit("default.yaml", {"data": DATA}, QUICK, out="alone").result
    beside = {"data": DATA | {"baseline": "tank:plain"}}
    result = lightmeta.fit("default.yaml", beside, QUICK, out="run").result
    assert capsys.readouterr().out.splitlines()[-1].startswith("The agent lost to the baseline")
    assert result["returns_by_episode"] == alone["returns_by_episode"]
    rows = list(csv.DictReader(Path("run/tasks.csv").read_text().splitlines()))
    leaks = [float(row["leak"]) for row in rows]
    assert [float(row["baseline_return"]) for row in rows] == pytest.approx(-6 * np.array(leaks), abs=1e-3)
    gain = sum(result["returns_by_episode"]) - sum(result["references"]["baseline"])
    assert result["gain_over_baseline"]["mean"] == pytest.approx(gain)
    assert result["behind_baseline"] == {"leak": [[min(leaks), max(leaks)]]}
    assert result["baseline_info"]["miss"] == pytest.approx(np.mean(leaks), abs=1e-3)

    # A finished run takes one, a test keeps it, and an agent does not need it.
    assert lightmeta.fit("default.yaml", beside, QUICK, out="alone").result["baseline"] == result["baseline"]
    assert lightmeta.test(ckpt_path="run/checkpoints/last.ckpt").result["baseline"] == result["baseline"]
    Path("tank.py").unlink()
    assert lightmeta.load("run/checkpoints/last.ckpt").act([15, 1]).shape == (1,)


@pytest.mark.slow
def test_compare_sets_the_adaptive_agent_against_it():
    settings = {"data": DATA | {"baseline": "tank:plain"}}
    lightmeta.compare("default.yaml", settings, QUICK, seeds=2, jobs=1, out="out")
    found = json.loads(Path("out/comparison.json").read_text())
    gain = found["adaptive"]["mean"] - found["baseline"]["mean"]
    assert found["gain_over_baseline"]["mean"] == pytest.approx(gain)
    assert found["baseline"]["low"] < found["baseline"]["mean"] < found["baseline"]["high"]
    page = Path("out/report.html").read_text()
    assert "the baseline:" in page and ">Baseline<" in page


def test_the_ranges_in_which_the_agent_is_behind_are_named():
    loads = np.arange(20.0)
    tasks = [{"load": load, "floor": ["ice", "tar"][load > 3]} for load in loads.tolist()]
    contest = Contest.of_agent(np.where(loads < 4, -11, -5.0), np.full(20, -10.0), tasks)
    assert contest.behind == {"load": [[0, 3]], "floor": ["ice"]}
    assert contest.sentences() == (
        "The agent beat the baseline: −6.2 per trial against −10.0 (95% interval of the gain 2.6 to 5.0). "
        "It did no better for load from 0 to 3; or for floor ice."
    )
    ahead = Contest.of_agent(loads % 2 + 1, 0 * loads, tasks)
    assert ahead.sentences().endswith("It was ahead over the whole range of load, floor.")
    assert "too little for a verdict" in Contest.of_agent(loads[:1], loads[:1], [{}]).sentences()


@pytest.mark.slow
def test_two_devices_clone_calibrate_and_score_the_baseline():
    data = {"env": "plants:Level", "baseline": "plants:timid", "vary": {"gain": {"uniform": [0.5, 1.5]}}}
    settings = {"data": data, "model.batch_size": 64, "trainer": {"devices": 2, "accelerator": "cpu"}}
    run = lightmeta.fit("default.yaml", settings, init_from="plants:timid", total_steps=200, out="two")
    alone = lightmeta.test(ckpt_path=run.checkpoint).result
    assert alone["baseline"] == run.result["baseline"]
    assert alone["task_estimate"]["gain"]["trial"] == pytest.approx(
        run.result["task_estimate"]["gain"]["trial"]
    )
