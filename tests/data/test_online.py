import lightning
import pytest
import torch

import lightmeta
from lightmeta import SAC, ConfigError, TaskDataModule, TrainingError
from lightmeta.agents.base import RandomAgent
from support import fit, make, small_data, trainer


def counter_trials(*lengths):
    tasks = [{"length": length} for length in lengths]
    data = TaskDataModule("toys:Counter", test_tasks=tasks, test_trials=1)
    return data.evaluation_trials(RandomAgent(data.spec))


def test_a_batch_is_whole_trials_with_true_last_observations():
    trials = counter_trials(2, 7)
    short, long = ({name: column.int().tolist() for name, column in trial.items()} for trial in trials)
    padding = [0] * 6
    assert [time for time, _ in short["observation"]] == [0, 1, 0, 1, *padding]
    assert [time for time, _ in short["next_observation"]] == short["reward"] == [1, 2, 1, 2, *padding]
    assert short["episode_start"] == [1, 0, 1, 0, *padding]
    assert short["terminated"] == [0, 1, 0, 1, *padding]
    assert short["valid"] == [1, 1, 1, 1, *padding]
    assert long["reward"] == [1, 2, 3, 4, 5] * 2
    assert long["truncated"] == [0, 0, 0, 0, 1] * 2
    assert not any(short["truncated"] + long["terminated"])


def test_the_agent_hears_of_each_step_once_and_acts_on_resets():
    class Listener(RandomAgent):
        def start_episode(self, state, noise):
            events.append("start")
            return state

        def act(self, state, observation, *, deterministic):
            events.append(("act", observation[0, 0].item()))
            return super().act(state, observation, deterministic=deterministic)

        def observe(self, state, experience):
            events.append(("saw", experience.reward[0].item(), experience.next_observation[0, 0].item()))
            return state

    events = []
    data = TaskDataModule("toys:Counter", test_tasks=[{"length": 2}], test_trials=1)
    data.evaluation_trials(Listener(data.spec))
    episode = ["start", ("act", 0), ("saw", 1, 1), ("act", 1)]
    assert events == [*episode, ("saw", 2, 2), *episode]


def test_splits_depend_on_the_task_seed_alone():
    def tasks(seed, **settings):
        lightning.seed_everything(seed, verbose=False)
        return TaskDataModule("PointRobot", **{"train_tasks": 5, "val_tasks": 5} | settings).tasks

    assert tasks(0) == tasks(1) != tasks(0, task_seed=1)
    assert tasks(0, train_tasks=9)["test"] == tasks(0)["test"]
    assert len({str(task) for split in tasks(0).values() for task in split}) == 1010


def test_held_out_tasks_reach_neither_replay_nor_statistics():
    held_out = [{"length": 50}]
    data = small_data("toys:Counter", train_tasks=[{"length": 3}], val_tasks=held_out, test_tasks=held_out)
    model = SAC(data.spec, normalize_observations=True, warmup_steps=100, updates_per_step=0.1)
    trainer(300).fit(model, data)
    assert model.scores["val"].returns.mean() == 1 + 2 + 3 + 4
    assert len(model.replay) == model.env_steps == model.normalizer.observations.count.round()
    assert model.replay.sample_steps(1000).observation[:, 1].unique().tolist() == [3]


@pytest.mark.parametrize("parallel_envs", [1, 7, 32])
def test_success_counts_each_task_once(parallel_envs):
    data = TaskDataModule("toys:Flagged", test_tasks=[{"id": n} for n in range(20)], test_trials=20)
    data.family.parallel_envs = parallel_envs
    (logged,) = trainer().test(SAC(data.spec), data, verbose=False)
    assert logged["test/success_rate"] == pytest.approx(0.05)


def test_a_score_does_not_depend_on_replay_or_on_earlier_evaluations():
    model, data = make("pearl")
    fitted = fit(model, data, 100)
    fitted.test(model, data, verbose=False)
    fitted.save_checkpoint("agent.ckpt", weights_only=True)
    fresh = lightmeta.PEARL.load_from_checkpoint("agent.ckpt")
    torch.manual_seed(5)
    trainer().test(fresh, make("pearl")[1], verbose=False)
    assert torch.equal(fresh.scores["test"].returns, model.scores["test"].returns)


@pytest.mark.parametrize("num_envs", [1, 8, 50])
def test_the_update_ratio_does_not_depend_on_the_envs(num_envs):
    data = small_data("toys:Constant", num_envs=num_envs)
    model = SAC(data.spec, warmup_steps=50, updates_per_step=0.3, batch_size=4, hidden_sizes=[4])
    fitted = fit(model, data, 200)
    assert model.updates == fitted.global_step == int(0.3 * (model.env_steps - 50) + 1e-6)


def test_a_broken_env_names_its_task():
    data = small_data("toys:Constant", env_kwargs={"reward": float("nan")})
    with pytest.raises(TrainingError, match="NaN or infinite reward in the task"):
        fit(SAC(data.spec), data, 10)


def test_a_model_for_another_env_is_refused():
    with pytest.raises(ConfigError, match="was built for observation_fields"):
        fit(make("sac")[0], small_data("toys:Constant"), 10)
