import pytest
import torch

from lightmeta import ConfigError
from lightmeta.replay import Replay
from lightmeta.replay.working_set import WorkingSet
from support import make, same_weights, small_data, steps_of, trainer

SPEC = small_data("toys:Constant", episode_steps=6).spec
CPU = torch.device("cpu")


def filled(capacity, count):
    """Trial n has the task n % 3 and 1 + n % 6 steps. Its rewards are n, and its observations the time."""
    replay = Replay(SPEC, capacity, CPU)
    for numbers in torch.arange(count).split(4):
        time, shape = torch.arange(6).expand(len(numbers), 6), (len(numbers), 6)
        number = numbers.unsqueeze(1).expand(shape)
        replay.add(
            steps_of(shape, observation=time.unsqueeze(-1), reward=number, valid=time <= number % 6),
            numbers % 3,
        )
    return replay


def test_only_whole_trials_survive_a_wrap_and_steps_are_uniform():
    replay = filled(20, 30)
    assert len(replay) == 2 + 3 + 4 + 5 + 6
    steps = replay.sample_steps(40_000)
    keys, counts = (10 * steps.reward + steps.observation[:, 0]).unique(return_counts=True)
    assert keys.tolist() == [10 * n + time for n in range(25, 30) for time in range(1 + n % 6)]
    assert counts.min() > 1800


@pytest.mark.parametrize("capacity", [6, 7, 23, 1000])
def test_samples_never_span_trials_or_tasks(capacity):
    replay = filled(capacity, 29)
    tasks = replay.sample_tasks(100)
    trials, steps = replay.sample_task_trials(tasks), replay.sample_task_steps(tasks, 9)
    assert (steps.reward % 3 == trials.reward[:, :1] % 3).all()
    for batch in (trials, replay.sample_trials(100)):
        assert (batch.reward == batch.reward[:, :1]).all()
        assert torch.equal(batch.valid.sum(1), 1 + batch.reward[:, 0] % 6)
        assert torch.equal(batch.observation[..., 0] * batch.valid, torch.arange(6) * batch.valid)


def test_context_can_be_limited_to_the_latest_trials():
    replay = filled(1000, 30)
    tasks = replay.sample_tasks(300)
    assert replay.sample_task_trials(tasks, latest_trials=2).reward.unique().tolist() == list(range(24, 30))
    assert replay.sample_task_steps(tasks, 5, latest_trials=1).reward.unique().tolist() == [27, 28, 29]


def test_one_off_tasks_are_never_mixed():
    replay = Replay(SPEC, 100, CPU)
    replay.add(steps_of((3, 6), reward=torch.arange(3).view(3, 1).expand(3, 6)), torch.full((3,), -1))
    rewards = replay.sample_task_steps(replay.sample_tasks(50), 8).reward
    assert (rewards == rewards[:, :1]).all()
    assert rewards.unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("capacity", "message"), [(5, "one trial has up to 6"), (10**13, "would need .* GiB")]
)
def test_impossible_capacities_are_refused(capacity, message):
    with pytest.raises(ConfigError, match=message):
        Replay(SPEC, capacity, CPU)


def test_working_set_deals_each_usable_row_once_in_each_pass():
    rows, working = torch.arange(8), WorkingSet(CPU)
    working.fill({"row": rows}, usable=rows % 2 == 0, passes=2)
    for _ in range(3):
        assert sorted(
            working.next_minibatch(3)["row"].tolist() + working.next_minibatch(1)["row"].tolist()
        ) == [0, 2, 4, 6]


def test_windows_stay_inside_one_trial_and_reach_both_ends():
    windows = filled(23, 29).sample_windows(2000, 3)
    assert (windows.reward == windows.reward[:, :1]).all()
    assert torch.equal(windows.valid.sum(1), (1 + windows.reward[:, 0] % 6).clamp(max=3))
    assert torch.equal(windows.observation[..., 0].diff(), windows.valid[:, 1:])
    assert windows.observation[windows.reward[:, 0] == 28, 0].unique().tolist() == [0, 1, 2]


def test_a_short_run_reserves_only_what_it_fills_and_may_go_on():
    def run(*budgets):
        model, data = make("sac", replay_capacity=10**9)
        for index, budget in enumerate(budgets):
            fitted = trainer(budget, limit_val_batches=0)
            fitted.fit(model, data, ckpt_path="short.ckpt" if index else None)
            fitted.save_checkpoint("short.ckpt")
            assert model.env_steps <= model.replay.reserved < 2 * budget
        return model

    assert same_weights(run(60, 200), run(200))
