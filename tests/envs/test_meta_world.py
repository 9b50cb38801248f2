"""Meta-World, on the real package. It pins an older MuJoCo, so it has an environment of its own in CI."""

import gc
import pickle
import runpy
import weakref
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from lightmeta import ConfigError, OfflineDataModule, TaskDataModule
from lightmeta.cli import main
from lightmeta.data.collection import ScriptedAgent
from lightmeta.training.evaluation import score
from support import TESTS, result

metaworld = pytest.importorskip("metaworld")


def goals(data, split):
    env, found = data.family.make(), []
    for task in data.tasks[split]:
        env.set_task(task)
        assert not env.reset()[0][-3:].any()
        found.append(tuple(env._env._target_pos))
    return found


def test_ml1_keeps_its_splits_apart():
    data, benchmark = TaskDataModule("MetaWorldML1"), metaworld.ML1("reach-v3", seed=0)
    train, val, test = (goals(data, split) for split in ("train", "val", "test"))
    for ours, theirs in [(train, benchmark.train_tasks), (test, benchmark.test_tasks)]:
        assert ours == [tuple(pickle.loads(task.data)["rand_vec"][-3:]) for task in theirs]
    assert len({*train, *val, *test}) == 50 + 10 + 50


@pytest.mark.parametrize(("name", "kinds"), [("MetaWorldML10", 10), ("MetaWorldML45", 45)])
def test_held_out_kinds_serve_only_the_test(name, kinds):
    tasks = TaskDataModule(name).tasks
    train, val, test = ({task["env"] for task in tasks[split]} for split in ("train", "val", "test"))
    assert (len(train), len(test), len(tasks["train"]), len(tasks["test"])) == (kinds, 5, 50 * kinds, 250)
    assert train == val and not train & test


@pytest.mark.parametrize("parallel_envs", [2, 16])
def test_one_solved_goal_in_three_scores_a_third(parallel_envs):
    protocol = {"adaptation_episodes": 1, "scored_episodes": 2}
    data = TaskDataModule("MetaWorldML1", env_kwargs=protocol, test_tasks=3, episode_steps=70)
    data.family.parallel_envs, found = parallel_envs, []
    targets = torch.tensor([goals(data, "test")[0], [0.4, 0.5, 0.4], [0.4, 0.5, 0.4]]).float()
    for batch, part in enumerate(targets.split(parallel_envs)):
        agent = ScriptedAgent(
            lambda seen, *_, goal=part: torch.nn.functional.pad(10 * (goal - seen[:, :3]), (0, 1))
        )
        found += score(data.evaluation_trials(agent, batch=batch)).success.tolist()
    assert found == [1, 0, 0]


@pytest.mark.parametrize(("split", "expected"), [("train", 3), ("val", 6), ("test", 6)])
def test_only_training_episodes_are_cut_short(split, expected):
    data = TaskDataModule("MetaWorldML1", env_kwargs={"training_steps": 3}, episode_steps=6)
    (env := data.family.make()).set_task(data.tasks[split][0])
    env.reset()
    assert [env.step(np.zeros(4))[3] for _ in range(expected)] == [False] * (expected - 1) + [True]


@pytest.mark.parametrize("name", ["reach-v3", "push-v3", "pick-place-v3"])
def test_random_pucks_change_only_the_pucks_of_training(name):
    plain, mixed = (
        TaskDataModule("MetaWorldML1", env_kwargs={"name": name, "random_pucks": each})
        for each in (False, True)
    )
    assert mixed.spec.task_size == 3
    first = mixed.tasks["train"][0]
    mixed.family.make().set_task(first | {"goal": np.array(first["goal"])})

    def pucks(data, split, indices):
        (env := data.family.make()).reset(seed=0)
        return {tuple((env.set_task(data.tasks[split][i]) or env.reset())[0][4:6].round(4)) for i in indices}

    for split in ("train", "val", "test"):
        expected = np.array(goals(plain, split))[:, :2]
        assert np.array_equal(np.array(goals(mixed, split))[:, :2], expected)
        assert np.array_equal([task["goal"][:2] for task in mixed.tasks[split]], expected)
        if split != "train":
            assert pucks(mixed, split, [3, 3, 3]) == pucks(plain, split, [3])
    seen = pucks(mixed, "train", [3] * 20)
    assert len(seen) > 5 and seen <= pucks(plain, "train", range(50))


def scripted_episode(env, task):
    """Each step's reward and observation, and whether any succeeded."""
    env.set_task(task)
    steps = [(env.reset(seed=0)[0], 0, False, False, {})]
    while not steps[-1][3]:
        steps.append(env.step(env.scripted_action(steps[-1][0])))
    return np.array([[each[1], *each[0]] for each in steps]), any(each[4].get("success") for each in steps)


def test_the_script_is_told_the_goal_that_the_observation_hides():
    data = TaskDataModule("MetaWorldML1", env_kwargs={"name": "pick-place-v3", "training_steps": 100})
    with pytest.raises(gymnasium.error.ResetNeeded):
        data.family.make().scripted_action(np.zeros(39))
    steps, succeeded = scripted_episode(data.family.make(), data.tasks["train"][0])
    assert succeeded and not steps[:, -3:].any()


def test_scripted_logs_hold_a_trial_of_each_training_task():
    demonstrate = runpy.run_path(TESTS.parent / "benchmarks" / "demonstrating.py")["demonstrate"]
    env = TaskDataModule("MetaWorldML1", env_kwargs={"training_steps": 20}).family.make()
    demonstrate(env, Path("logs"), seed=0)
    assert "2,000 logged steps of 50 task(s), in 100 episodes" in str(
        OfflineDataModule("logs", env="MetaWorldML1")
    )
    rewards = np.array([np.load(each) for each in Path("logs").glob("*/rewards.npy")])
    assert (rewards[:, 19] > rewards[:, 0]).all()


@pytest.mark.slow
def test_a_simulator_is_handed_on_and_keeps_nothing_of_its_last_task():
    data = TaskDataModule("MetaWorldML10", env_kwargs={"training_steps": 80})
    tasks, first, second = data.tasks["train"], data.family.make(), data.family.make()
    kinds = {task["env"]: task for task in tasks}
    for name, task in kinds.items():
        expected, _ = scripted_episode(first, task)
        scripted_episode(first, task | {"goal": 0})
        used = first._env
        scripted_episode(first, next(each for other, each in kinds.items() if other != name))
        found, _ = scripted_episode(second, task)
        assert second._env is used and first._env is not used
        assert np.array_equal(found, expected)
    spare = weakref.ref(first._env)
    scripted_episode(first, kinds["push-v3"])
    first.close()
    gc.collect()
    assert spare() is None


def test_log_rewards_change_nothing_else():
    envs = [
        TaskDataModule("MetaWorldML1", env_kwargs={"log_rewards": each}).family.make()
        for each in (False, True)
    ]
    plain, logged = (env.reset(seed=0) and env.step(np.ones(4)) for env in envs)
    assert logged[1] == pytest.approx(np.log(plain[1] + 0.01))
    assert np.array_equal(plain[0], logged[0]) and plain[2:] == logged[2:]


def test_bad_settings_are_named():
    with pytest.raises(ConfigError, match="log_rewards needs reward_function_version v2"):
        TaskDataModule("MetaWorldML1", env_kwargs={"log_rewards": True, "reward_function_version": "v1"})
    with pytest.raises(ConfigError, match="random_pucks needs one of reach-v3"):
        TaskDataModule("MetaWorldML1", env_kwargs={"name": "door-open-v3", "random_pucks": True})
    with pytest.raises(ConfigError, match="such as reach-v3"):
        TaskDataModule("MetaWorldML1", env_kwargs={"name": "reach-v2"})
    with pytest.raises(ConfigError, match="not one of ML1's"):
        TaskDataModule("MetaWorldML1", test_tasks=[{"env": "reach-v3", "split": "test", "goal": 50}])


@pytest.mark.parametrize(
    "name",
    ["ML1", pytest.param("ML10", marks=pytest.mark.slow), pytest.param("ML45", marks=pytest.mark.slow)],
)
def test_a_run_follows_the_protocol(name):
    short = ["--data.episode_steps=5", "--data.num_envs=2", "--data.val_tasks=2", "--data.test_tasks=2"]
    short += ["--model.warmup_steps=0", "--total_steps=40", "--trainer.default_root_dir=run"]
    main(["fit", "--config=pearl-metaworld.yaml", f"--data.env=MetaWorld{name}", *short])
    found = result(Path("run"))
    assert (
        len(found["returns_by_episode"]) == 13 and np.isfinite(found["success_rate"]) and found["updates"] > 0
    )
