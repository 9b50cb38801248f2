"""Reading logs as people save them, and refusing broken ones."""

import json
import shutil
import sys
import tracemalloc
from pathlib import Path

import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from lightmeta import ConfigError, OfflineDataModule
from support import refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


def clean(task=0, episodes=4, length=3):
    """BOReL's raw layout. The observation is (task, row), and the reward is the row."""
    row = np.arange(episodes * length, dtype=np.float32)
    ends, tasks = (row % length == length - 1), np.full_like(row, task)
    return {
        "obs": np.column_stack([tasks, row, 0 * row]),
        "next_obs": np.column_stack([tasks, row + 0.5, ends]),
        "actions": np.eye(3, dtype=np.float32)[row.astype(int) % 3],
        "rewards": row[:, None],
        "terminals": np.zeros((len(row), 1), np.uint8),
    }


def save(root, change=lambda arrays: {}, tasks=(0, 1), **sizes):
    for task in tasks:
        (folder := Path(root, f"seed_0_goal_{task}_-0.5")).mkdir(parents=True)
        arrays = clean(task, **sizes)
        for name, array in (arrays | change(arrays)).items():
            if array is not None:
                np.save(folder / f"{name}.npy", array)
    return root


def trials(path, count=40, **settings):
    return OfflineDataModule(path, **settings).sample_trials(count, np.random.default_rng(0))


def test_trials_are_runs_of_episodes():
    data = OfflineDataModule(save("logs"))
    assert (data.spec.observation_size, data.spec.action_shape, data.spec.discrete) == (2, (3,), True)
    assert (data.spec.episode_steps, data.spec.episodes_per_trial) == (3, 2)
    found = trials("logs")
    assert {tuple(rewards) for rewards in found["reward"].tolist()} == {
        (0, 1, 2, 3, 4, 5),
        (6, 7, 8, 9, 10, 11),
    }
    assert torch.equal(found["observation"], torch.stack([found["task_id"], found["reward"]], -1))
    assert torch.equal(found["next_observation"][..., 1], found["reward"] + 0.5)
    assert torch.equal(found["action"].argmax(-1), found["reward"].long() % 3)
    assert torch.equal(found["task"], torch.stack([found["task_id"], torch.full(found.shape, -0.5)], -1))
    assert (
        found["episode_start"][0].tolist() == [1, 0, 0] * 2
        and found["truncated"][0].tolist() == [0, 0, 1] * 2
    )
    assert found["valid"].all() and not found["terminated"].any()


def without_flags(arrays):
    return {name: arrays[name][:, :2] for name in ("obs", "next_obs")}


def transformed(arrays):
    wide = {name: np.column_stack([arrays[name], np.ones((12, 10))]) for name in ("obs", "next_obs")}
    return {name: array.reshape(2, 6, -1).transpose(1, 0, 2) for name, array in (arrays | wide).items()}


VARIANTS = {
    "float64": lambda a: {name: array.astype(np.float64) for name, array in a.items()},
    "big-endian, by columns": lambda a: {name: np.asfortranarray(array, ">f4") for name, array in a.items()},
    "no last axis": lambda a: {"rewards": a["rewards"][:, 0], "terminals": a["terminals"][:, 0]},
    "Boolean flags": lambda a: {"terminals": a["terminals"].astype(bool)},
    "integer rewards": lambda a: {
        "rewards": a["rewards"].astype(int),
        "terminals": a["terminals"].astype(int),
    },
    "action numbers": lambda a: {"actions": a["actions"].argmax(1)},
    "action numbers as floats": lambda a: {"actions": a["actions"].argmax(1)[:, None] * 1.0},
    "timeouts": lambda a: without_flags(a) | {"timeouts": a["next_obs"][:, 2] > 0},
    "at the goal": lambda a: {"terminals": (a["rewards"] > 3).astype(np.uint8)},
    "rewards in parts": lambda a: {
        "rewards": None,
        "reward_goal": a["rewards"] + 1,
        "reward_ctrl": -np.ones(12),
    },
    "transformed": transformed,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logs_as_people_save_them_equal_clean_ones(variant):
    assert_same(save("logs", VARIANTS[variant]))


def assert_same(path, **settings):
    save("clean")
    assert OfflineDataModule(path, **settings).spec == OfflineDataModule("clean").spec
    torch.testing.assert_close(
        *(each.to_dict() for each in (trials(path, **settings), trials("clean"))), equal_nan=True
    )


def test_a_time_limit_stands_in_for_flags():
    assert_same(save("logs", without_flags), episode_steps=3)


def test_stray_files_and_outer_folders_change_nothing():
    root = save("my lögs/GridNavi-v2/data")
    save(f"{root}/.ipynb_checkpoints", tasks=[5])
    Path(root, "plots").mkdir()
    for name in ("notes.txt", ".DS_Store", "plots/mean.npy", "seed_0_goal_0_-0.5/._obs.npy", "dataset.json"):
        Path(root, name).write_text("{}")
    assert_same("my lögs")


def test_tasks_of_unequal_size_are_drawn_evenly_and_whole():
    save("logs", tasks=[0], episodes=1, length=2)
    found = trials(save("logs", tasks=[1], episodes=7), 2000)
    assert found["task_id"].float().mean() == pytest.approx(0.5, abs=0.04)
    seen = {tuple(row) for row in found["observation"][found["valid"]].tolist()}
    assert seen == {(0, 0), (0, 1), *((1, row) for row in range(21))}
    assert set(found["valid"].sum(1).tolist()) == {2, 3, 6} and not found["reward"][~found["valid"]].any()


def test_a_real_termination_ends_an_episode():
    terminals = np.isin(np.arange(12), [1, 8])
    save("logs", lambda a: without_flags(a) | {"terminals": terminals})
    found = trials("logs", episode_steps=4, episodes_per_trial=4)[0]
    assert found["terminated"].nonzero().flatten().tolist() == [1, 8]
    assert found["truncated"].nonzero().flatten().tolist() == [5, 11]


def test_a_step_from_before_the_reset_is_left_out():
    def stale(arrays):
        arrays["obs"][3] = arrays["next_obs"][2]
        return {}

    assert trials(save("logs", stale), episodes_per_trial=4)["reward"][0, :5].tolist() == [0, 1, 2, 4, 5]


def test_actions_in_their_own_units():
    save("logs", lambda a: {"actions": a["rewards"] * [1, -10]})
    with pytest.raises(ConfigError, match=r"actions\.npy has actions from -110 to 11.*Set action_bounds"):
        OfflineDataModule("logs")
    data = OfflineDataModule("logs", action_bounds=[[0, -200], [20, 0]])
    found = data.sample_trials(1, np.random.default_rng(0))[0]
    assert data.spec.to_env_actions(found["action"].numpy()) == pytest.approx(
        found["reward"].numpy()[:, None] * [1, -10], abs=1e-4
    )


@pytest.mark.parametrize(("logged", "expected"), [(-0.5, -0.5), (2.5, 0), (1, None)])
def test_an_env_decides_the_units_only_if_that_is_beyond_doubt(logged, expected):
    columns = {name: np.zeros(4) for name in ("obs", "next_obs")} | {
        "terminals": np.ones(4),
        "rewards": np.ones(4),
    }
    save("logs", lambda _: columns | {"actions": np.full(4, logged)}, tasks=[0])
    if expected is None:
        with pytest.raises(ConfigError, match=r"Set action_bounds to \[\[1.0\], \[4.0\]\] or to \[-1, 1\]"):
            trials("logs", env="toys:Peak")
    else:
        assert (trials("logs", env="toys:Peak")["action"][:, 0] == expected).all()


def test_the_authors_note_of_the_trial_length_is_read():
    (Path(save("logs", tasks=[0])) / "seed_0_goal_0_-0.5/online_config.json").write_text(
        '{"max_rollouts_per_task": 4}'
    )
    assert OfflineDataModule("logs").spec.episodes_per_trial == 4


BROKEN = {
    "next_obs.npy is missing": lambda a: {"next_obs": None},
    "obs.npy is missing": lambda a: {"obs": None},
    "actions.npy has 11 steps, but obs.npy has 12": lambda a: {"actions": a["actions"][1:]},
    "rewards.npy has a NaN or an infinity in row 7": lambda a: {
        "rewards": np.where(a["rewards"] == 7, np.nan, 0)
    },
    "obs.npy has a NaN or an infinity in row 1": lambda a: {"obs": a["obs"].astype(float) * [1, 1e300, 1]},
    "rewards.npy has 2 numbers for each step": lambda a: {"rewards": np.zeros((12, 2))},
    "terminals.npy must hold only 0 and 1": lambda a: {"terminals": a["rewards"]},
    "rewards.npy cannot be read: it holds pickled objects": lambda a: {
        "rewards": a["rewards"].astype(object)
    },
    "rewards.npy holds <U": lambda a: {"rewards": a["rewards"].astype(str)},
    "obs.npy has shape (0, 3)": lambda a: {name: array[:0] for name, array in a.items()},
    "next_obs.npy does not show where episodes end": without_flags,
    "next_obs.npy does not show where episodes end: its last": lambda a: {
        "next_obs": np.column_stack([a["next_obs"][:, :2], np.isin(np.arange(12), [2, 3, 7])])
    },
    "obs.npy has three axes": lambda a: {
        name: array.reshape(4, 3, -1)
        for name, array in (a | without_flags(a) | {"timeouts": a["next_obs"][:, 2:]}).items()
    },
    "obs.npy has 3 numbers a step": lambda a: {n: np.tile(a[n], 2)[:, 2:] for n in ("obs", "next_obs")},
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_log_is_named_before_training(message):
    save(save("logs", tasks=[0]), BROKEN[message], tasks=[1])
    with pytest.raises(ConfigError) as refused:
        OfflineDataModule("logs")
    assert str(Path("logs/seed_0_goal_1_-0.5", message.split()[0])) in str(refused.value)
    assert message in str(refused.value)


def test_the_command_line_refuses_in_one_line(capsys):
    fit, file = ["fit", "--config=borel.yaml"], Path(save("logs"), "seed_0_goal_1_-0.5/obs.npy")
    assert "data.path is missing" in refusal(capsys, *fit)
    assert "nowhere is not a folder" in refusal(capsys, *fit, "--data.path=nowhere")
    assert "the env's observations have 4" in refusal(
        capsys, *fit, "--data.path=logs", "--data.env=CartPole-v1"
    )
    assert "the env needs 5" in refusal(capsys, *fit, "--data.path=logs", "--data.env=GridNavi")
    assert "needs the reward function" in refusal(
        capsys, *fit, "--data.path=logs", "--data.mixing=relabelling"
    )
    save("both/data"), save("both/data_bamdp")
    assert "several datasets" in refusal(capsys, *fit, "--data.path=both")
    file.write_bytes(file.read_bytes()[:-8])
    assert f"{file} cannot be read: it is cut short" in refusal(capsys, *fit, "--data.path=logs")
    assert not Path("runs").exists()


def test_logs_are_not_held_in_memory():
    save("logs", tasks=range(20), episodes=500, length=50)
    size = sum(file.stat().st_size for file in Path("logs").rglob("*.npy"))
    tracemalloc.start()
    trials("logs")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 5


def minari_episodes(task, observations=4):
    return [
        EpisodeBuffer(
            observations={"x": 100.0 * task + 10 * episode + np.arange(observations)[:, None]},
            actions=np.float32([[0], [5], [10]]),
            rewards=[1, 2, 3],
            terminations=[False, False, episode == 1],
            truncations=[False, False, episode == 0],
        )
        for episode in range(2)
    ]


@pytest.fixture
def create(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    described = {"observation_space": spaces.Dict(x=spaces.Box(0, 999, (1,), np.float64))}
    described["action_space"] = spaces.Box(0, 10, (1,))
    return lambda name, episodes: minari.create_dataset_from_buffers(name, episodes, **described)


@pytest.mark.parametrize("path", ["minari", "minari:lab", "minari:one-v0"])
def test_minari_steps_are_aligned(path, create):
    if path == "minari:one-v0":
        storage = create("one-v0", minari_episodes(0) + minari_episodes(1)).storage
        storage.update_episode_metadata([{"task": task} for task in (7, 7, 8, 8)])
    else:
        for task in range(2):
            create(f"lab/task{task}-v0", minari_episodes(task))
    found = trials(path)
    start = 100 * found["task_id"] + torch.tensor([0, 1, 2, 10, 11, 12])
    assert torch.equal(found["observation"][..., 0], start.float()) and len(found["task_id"].unique()) == 2
    assert torch.equal(found["next_observation"], found["observation"] + 1)
    assert (found["action"][0, :3, 0].tolist(), found["reward"][0, :3].tolist()) == ([-1, 0, 1], [1, 2, 3])
    assert (found["truncated"][0].nonzero().tolist(), found["terminated"][0].nonzero().tolist()) == (
        [[2]],
        [[5]],
    )
    assert path != "minari:one-v0" or torch.equal(found["task"][..., 0], found["task_id"] + 7.0)


def test_broken_minari_data_is_named(create, monkeypatch):
    create("short-v0", minari_episodes(0, observations=3))
    with pytest.raises(
        ConfigError, match=r"short-v0 cannot be read. Episode 0 has 3 observations for 3 actions"
    ):
        OfflineDataModule("minari:short-v0")
    shutil.rmtree("minari")
    create("good-v0", minari_episodes(0))
    with pytest.raises(ConfigError, match=r"good-v0 cannot be read. It has observation_fields"):
        OfflineDataModule("minari", env="Pendulum-v1")
    with monkeypatch.context() as without, pytest.raises(ConfigError, match="minari extra"):
        without.setitem(sys.modules, "minari", None)
        OfflineDataModule("minari")
    metadata = Path("minari/good-v0/data/metadata.json")
    metadata.write_text(
        json.dumps({k: v for k, v in json.loads(metadata.read_text()).items() if k != "action_space"})
    )
    with pytest.raises(ConfigError, match=r"metadata\.json does not hold the observation and action spaces"):
        OfflineDataModule("minari")
