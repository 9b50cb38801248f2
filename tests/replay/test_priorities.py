"""Which trials a prioritised replay prefers."""

import numpy as np
import pytest
import torch

import lightmeta
from lightmeta.replay.priorities import PrioritizedReplay
from lightmeta.replay.sampling import PrioritizedSampling, luck
from support import fit, small_data, steps_of


def luck_of(rewards):
    return luck(np.full(len(rewards), rewards.shape[1]), rewards.sum(1), (rewards**2).sum(1), rewards.max(1))


def test_a_rare_reward_weighs_about_as_much_as_all_other_trials():
    rewards = np.zeros((50, 10))
    rewards[7, 3] = 1
    # The trial holds 0.99604 of the squared deviations, 0.998 in all, and a fiftieth of the steps.
    expected = np.eye(50)[7] * 50 * (0.99604 / 0.998 - 0.02)
    assert luck_of(rewards) == pytest.approx(expected)
    assert luck_of(1e3 * rewards - 40) == pytest.approx(expected)


def test_nothing_is_lucky_about_common_rewards_noise_or_a_rare_loss():
    rng, loss = np.random.default_rng(0), np.zeros((50, 10))
    loss[7, 3] = -1
    for rewards in (rng.random((500, 100)) < 0.2, np.ones((5, 4)), loss):
        assert not luck_of(rewards.astype(float)).any()
    assert luck_of(rng.normal(size=(500, 100))).mean() < 0.02


def replay_of(lengths, capacity=1000):
    """Each trial's rewards are its number. Later trials have earlier tasks, so the index reverses them."""
    replay = PrioritizedReplay(small_data("toys:TwoArms").spec, capacity, torch.device("cpu"))
    for number, length in enumerate(lengths):
        trial = steps_of((1, length), 1, 2, 1, reward=[[number] * length])
        replay.add(trial, torch.tensor([9 - number]))
    return replay


def shares(replay, length):
    return (replay.sample_runs(3000, length)[0].reward[:, 0].long().bincount() / 3000).tolist()


def test_recent_trials_come_more_often_also_once_old_ones_are_gone():
    replay = replay_of([3, 3, 3, 3], capacity=9)
    replay.prioritize(PrioritizedSampling(recency=2, luck_weight=1), 0, window=3)
    assert shares(replay, 2) == pytest.approx([0, 1 / 14, 4 / 14, 9 / 14], abs=1e-3)
    restored = replay_of([], capacity=9)
    restored.load_state_dict(replay.state_dict())
    assert shares(restored, 2) == pytest.approx(shares(replay, 2), abs=1e-3)


def test_a_trial_counts_once_for_each_window_that_it_holds():
    replay = replay_of([1, 2, 6])
    replay.prioritize(PrioritizedSampling(), 0, window=2)
    assert shares(replay, 2) == pytest.approx([0.2, 0.2, 0.6], abs=1e-3)


def test_single_steps_and_tasks_follow_the_same_priorities():
    replay = replay_of([3, 3, 3, 3], capacity=9)
    replay.prioritize(PrioritizedSampling(recency=2), 0, window=1)
    by_task = replay.sample_task_steps(replay.sample_tasks(3000), 1)
    for steps in (replay.sample_steps(3000), replay.sample_trials(3000)[:, 0], by_task[:, 0]):
        drawn = (steps.reward.long().bincount() / 3000).tolist()
        assert drawn == pytest.approx([0, 1 / 14, 4 / 14, 9 / 14], abs=1e-3)


def test_saving_copies_no_steps_and_stores_no_empty_room():
    data = lightmeta.TaskDataModule("Pendulum-v1", episode_steps=5, num_envs=1)
    fit(model := lightmeta.SAC(data.spec, replay_capacity=1000), data, 5)
    model.replay._reserve(1000)
    rows = model.replay.state_dict()["rows"]
    assert rows.data_ptr() == model.replay._rows.data_ptr()
    assert rows.untyped_storage().nbytes() == 5 * 4 * rows.shape[1]
