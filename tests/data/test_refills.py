"""Rows of a batched simulator that go on while others finish their trials."""

import pytest
import torch

import lightmeta
from lightmeta import TaskDataModule
from lightmeta.agents.base import RandomAgent
from lightmeta.data.collection import TrialCollector
from strangers import TorchWalkers, Walker, Walkers
from support import Rows, fit


class Counting(RandomAgent):
    """Remembers how many steps it has heard of, and notes that as it acts."""

    def initial_state(self, batch_size, device):
        return {"steps": torch.zeros(batch_size)}

    def act(self, state, observation, *, deterministic):
        self.heard = [*getattr(self, "heard", []), state["steps"].tolist()]
        return super().act(state, observation, deterministic=deterministic)

    def observe(self, state, experience):
        return {"steps": state["steps"] + 1}


def played(env, mode, lengths, agent=Counting, **settings):
    settings = {"episodes_per_trial": 1, "episode_steps": 9} | settings
    data = TaskDataModule(env, env_kwargs={"mode": mode}, num_envs=len(lengths), **settings)
    tasks = [{"length": each} for each in lengths]
    collector = TrialCollector(data.family, data.spec, len(tasks), torch.device("cpu"), tasks[0])
    agent = agent(data.spec)
    return collector.collect(agent, tasks, range(len(tasks)), 0, deterministic=False, refills=True), agent


def times(trials):
    """Each step pays its time within the episode."""
    steps = trials[trials["valid"]]
    assert torch.equal(steps["observation"][:, 0] + 1, steps["reward"])
    assert torch.equal(steps["next_observation"][:, 0], steps["reward"])
    assert torch.equal(steps["episode_start"], steps["reward"] == 1)
    assert not trials["reward"][~trials["valid"]].any()
    return [trial["reward"][: trial["valid"].sum()].int().tolist() for trial in trials]


@pytest.mark.parametrize("env", [Walkers, TorchWalkers])
@pytest.mark.parametrize(
    ("mode", "further", "heard"),
    [
        ("NextStep", [[1, 2, 3]], [0, 1, 2, 3, 0, 1, 2]),
        ("SameStep", [[1, 2, 3], [1]], [0, 1, 2, 0, 1, 2, 0]),
        ("Disabled", [[1, 2, 3], [1]], [0, 1, 2, 0, 1, 2, 0]),
    ],
)
def test_a_row_begins_trials_with_a_fresh_memory_until_the_last_first_one_ends(env, mode, further, heard):
    trials, agent = played(env, mode, [3, 7])
    assert times(trials) == [[1, 2, 3], [1, 2, 3, 4, 5, 6, 7], *further]
    assert trials["extra"][:, 0].tolist() == [False, False] + [True] * len(further)
    assert trials["task_id"][:, 0].tolist() == [0, 1] + [0] * len(further)
    assert trials["task"][:, 0, 0].tolist() == [3, 7] + [3] * len(further)
    assert [each[0] for each in agent.heard] == heard
    assert trials["truncated"].any(1).tolist() == [False] * 3 + [True] * (len(further) - 1)


def test_an_agent_without_memory_gets_the_episodes_in_one_row():
    trials, _ = played(Walkers, "NextStep", [2, 7], RandomAgent)
    assert times(trials) == [[1, 2, 1, 2, 1], [1, 2, 3, 4, 5, 6, 7]]
    assert trials["extra"].sum(1).tolist() == [3, 0]


def test_a_cut_never_turns_an_inner_termination_into_the_trials_end():
    trials, agent = played(Walkers, "SameStep", [3, 5, 1], episodes_per_trial=3)
    assert times(trials)[:5] == [[1, 2, 3] * 3, [1, 2, 3, 4, 5] * 3, [1] * 3, [1, 2, 3, 1, 2], [1] * 3]
    assert [each[0] for each in agent.heard] == [*range(9), *range(6)]


def test_a_row_that_only_a_reset_of_all_can_restart_gets_it():
    trials, _ = played(Walkers, "SameStep", [2, 99], episodes_per_trial=2, episode_steps=5)
    assert times(trials)[:2] == [[1, 2] * 2, [1, 2, 3, 4, 5] * 2]


class Silent(TorchWalkers):
    def __init__(self, num_envs, mode):
        super().__init__(num_envs, mode)
        self.metadata = {}


class Single(Walker):
    sample_task = Walkers.sample_task

    def __init__(self, mode):
        self.length = 1

    def set_task(self, task):
        self.length = task["length"]


@pytest.mark.parametrize("env", [Silent, Single])
def test_rows_idle_where_that_is_free_or_the_env_may_not_restart_them(env):
    trials, _ = played(env, "NextStep", [2, 7])
    assert times(trials) == [[1, 2], [1, 2, 3, 4, 5, 6, 7]] and "extra" not in trials


@pytest.mark.parametrize("method", [lightmeta.PPO, lightmeta.RL2, lightmeta.VariBAD])
def test_on_policy_methods_use_the_rows_and_log_only_whole_trials(method):
    tasks = [{"length": 2}, {"length": 7}]
    settings = {"train_tasks": tasks, "episodes_per_trial": 1, "episode_steps": 9, "batches_per_epoch": 1}
    data = TaskDataModule(Walkers, env_kwargs={"mode": "SameStep"}, num_envs=2, **settings)
    fit(model := method(data.spec), data, 1, logger=(logger := Rows()))
    assert model.env_steps == 14
    assert [row["train/return"] for row in logger.rows if "train/return" in row] == [(3 + 28) / 2]
