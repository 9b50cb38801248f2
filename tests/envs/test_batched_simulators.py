"""Gymnasium's vector envs in every autoreset mode, and families of one's own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import lightmeta
from documented import blocks
from lightmeta import ConfigError, TaskDataModule, TrainingError, nn
from lightmeta.agents.base import RandomAgent
from lightmeta.cli import main
from lightmeta.envs.families.point import PointRobot
from strangers import Doors, Locks, TorchWalkers, Walkers
from support import fit, returns_after

MODES = ["NextStep", "SameStep", "Disabled"]
CARTPOLES = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"


class Tally(RandomAgent):
    """Remembers how many steps it has heard of, and notes that as each episode starts."""

    def initial_state(self, batch_size, device):
        self.at_starts = []
        return {"steps": torch.zeros(batch_size)}

    def start_episode(self, state, noise):
        self.at_starts.append(state["steps"].tolist())
        return state

    def observe(self, state, experience):
        return {"steps": state["steps"] + 1}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env", [Walkers, TorchWalkers])
def test_no_step_crosses_an_episodes_end(env, mode):
    lengths = [1, 2, 5, 3]
    settings = {"test_tasks": [{"length": n} for n in lengths], "test_trials": 4, "episodes_per_trial": 3}
    data = TaskDataModule(env, env_kwargs={"mode": mode}, num_envs=4, episode_steps=4, **settings)
    trials = data.evaluation_trials(agent := Tally(data.spec))
    for trial, length in zip(trials, lengths, strict=True):
        steps, times = trial[trial["valid"]], list(range(1, min(length, 4) + 1)) * 3
        last = [time == times[-1] for time in times]
        assert trial["valid"].tolist() == [index < len(times) for index in range(12)]
        assert steps["observation"].tolist() == [[time - 1, length] for time in times]
        assert steps["next_observation"].tolist() == [[time, length] for time in times]
        assert steps["reward"].tolist() == times
        assert steps["episode_start"].tolist() == [time == 1 for time in times]
        assert steps["terminated" if length in (1, 3) else "truncated"].tolist() == last
        assert steps["success"].tolist() == [time == length for time in times]
        assert steps["action"].argmax(1).tolist() == [(time - 1) % 2 for time in times]
        assert steps["next_action_mask"].argmax(1).tolist() == [time % 2 for time in times]
    assert agent.at_starts == [[0, 0, 0, 0], [1, 2, 4, 3], [2, 4, 8, 6]]


def test_a_lost_arrival_is_refused():
    data = TaskDataModule(TorchWalkers, env_kwargs={"mode": "SameStep", "keeps_arrivals": False})
    with pytest.raises(TrainingError, match=r'info\["final_obs"\]'):
        data.evaluation_trials(RandomAgent(data.spec))


def test_one_instance_serves_training_and_evaluation():
    made = []

    def make(num_envs):
        made.append(num_envs)
        return Walkers(num_envs, "NextStep")

    data = TaskDataModule(make, num_envs=3, val_trials=10)
    lightmeta_trainer = fit(model := lightmeta.PPO(data.spec), data, 1)
    assert made == [3] and model.updates > 0
    lightmeta_trainer.test(model, data, verbose=False)
    assert made == [3, 3] and model.scores["test"].returns.shape == (100, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": 2}, "workers must be 0"),
        ({"env_kwargs": {"num_envs": 2}}, "Set data.num_envs"),
        ({"wrappers": ["gymnasium.wrappers.vector:NormalizeReward"]}, "normalize_returns"),
        ({"vary": {"gravity": {"uniform": [1, 2]}}}, "vary names gravity"),
        ({"env": lambda: Walkers(2, "NextStep")}, "takes an argument num_envs"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        TaskDataModule(**{"env": CARTPOLES} | settings)


def test_a_batched_family_terminates_and_restarts_single_rows():
    class Cliff(PointRobot):
        def start(self, task, generator):
            return torch.zeros_like(task)

        def terminated(self, state, task):
            return state[:, 0] > task[:, 0]

    class Right(RandomAgent):
        def act(self, state, observation, *, deterministic):
            return torch.tensor([[1.0, 0]]).expand(2, -1)

    data = TaskDataModule(
        Cliff, test_tasks=[{"goal": [x, 0]} for x in (0.15, 0.25)], test_trials=2, episodes_per_trial=2
    )
    trials = data.evaluation_trials(Right(data.spec))
    assert (10 * trials["next_observation"][..., 0]).round().tolist() == [
        [1, 2, 1, 2, 0, 0],
        [1, 2, 3, 1, 2, 3],
    ]
    assert trials["terminated"].sum(1).tolist() == [2, 2]


def test_ppo_learns_gymnasiums_own_vector_cartpole():
    settings = {
        "batch_size": 128,
        "learning_rate": 2e-3,
        "normalize_observations": True,
        "normalize_returns": True,
    }
    data = {"episode_steps": 100, "test_trials": 16}
    (_, (trained,)), (_, (untrained,)) = (
        returns_after(lightmeta.PPO, CARTPOLES, 8000, data, **settings | {"learning_rate": rate})
        for rate in (2e-3, 1e-12)
    )
    assert trained > 90 > untrained


@pytest.fixture
def examples():
    for name, block in zip(["carts.py", "darts.py"], blocks("batched-simulators.md"), strict=True):
        Path(name).write_text(block)


@pytest.mark.parametrize("env", ["carts:Carts", "darts:Darts", CARTPOLES])
def test_check_env_finds_the_examples_sound(env, examples, capsys):
    main(["check-env", f"--data.env={env}"])
    assert "No problems" in capsys.readouterr().out


@pytest.mark.parametrize(("hears", "least", "most"), [(True, -1.2, 0), (False, -9, -1.5)])
def test_rl2_adapts_in_the_vector_example_only_if_it_remembers_what_it_did(hears, least, most, examples):
    encoder = nn.GRUEncoder(size=16, **({} if hears else {"state_embedding": 0, "reward_embedding": 0}))
    settings = {"batch_size": 320, "learning_rate": 5e-3, "discount": 0.7, "normalize_observations": True}
    data = {"num_envs": 64, "episode_steps": 5, "test_tasks": 100}
    _, (_, last) = returns_after(lightmeta.RL2, "carts:Carts", 25_000, data, encoder=encoder, **settings)
    assert least < last < most


class Keys(Doors):
    """Its mask is a method, or in the form of a Dict that holds a Tuple."""

    def __init__(self, nested):
        super().__init__()
        self.nested = nested
        if nested:
            self.action_space = spaces.Dict(hand=spaces.Tuple([spaces.Discrete(3)]))
        else:
            self.action_masks = self.allowed

    def allowed(self):
        return np.int8([1 - self.bit, self.bit, 0])

    def info(self):
        return {"action_mask": {"hand": (self.allowed(),)}} if self.nested else {}

    def pay(self, action):
        return float(self.allowed()[action["hand"][0] if self.nested else action])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("vector", [SyncVectorEnv, pytest.param(AsyncVectorEnv, marks=pytest.mark.slow)])
def test_the_sub_envs_masks_and_time_limit_are_read(vector, nested):
    data = TaskDataModule(
        lambda num_envs: vector([lambda: TimeLimit(Keys(nested), 3)] * num_envs), num_envs=2
    )
    trials = data.evaluation_trials(RandomAgent(data.spec))
    data.family.close()
    assert (data.spec.episode_steps, data.spec.open_ended) == (3, False)
    assert trials["reward"].eq(1).all() and trials["action_mask"].sum(-1).eq(1).all()


def test_sub_envs_with_tasks_and_a_list_of_infos_are_refused():
    with pytest.raises(ConfigError, match=r"sub-envs have tasks.*data\.workers"):
        TaskDataModule(lambda num_envs: SyncVectorEnv([Locks] * num_envs))
    with pytest.raises(ConfigError, match="info as a list"):
        TaskDataModule(CARTPOLES, wrappers=["gymnasium.wrappers.vector:DictInfoToList"])


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_an_undeclared_same_step_reset_keeps_its_arrival(key):
    class Undeclared(Walkers):
        def __init__(self, num_envs):
            super().__init__(num_envs, "SameStep")
            self.metadata = {}

        def step(self, actions):
            *results, info = super().step(actions)
            return *results, {key if name == "final_obs" else name: each for name, each in info.items()}

    data = TaskDataModule(Undeclared, num_envs=1, test_tasks=[{"length": 2}], test_trials=1)
    trials = data.evaluation_trials(RandomAgent(data.spec))
    assert trials["next_observation"][trials["valid"]][:, 0].tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("limit", [None, 4])
def test_a_wrapper_finds_a_built_in_familys_time_limit(limit):
    wrapper = {"gymnasium.wrappers:TimeAwareObservation": {"normalize_time": True}}
    data = TaskDataModule("PointRobot", wrappers=[wrapper], episode_steps=limit, test_tasks=1, test_trials=1)
    times = data.evaluation_trials(RandomAgent(data.spec))["next_observation"][0, : limit or 20, -1]
    torch.testing.assert_close(times, torch.arange(1, len(times) + 1) / (limit or 20))
