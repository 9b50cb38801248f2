"""Logs are read as they were meant, or the doubt is named. Nothing in them is dropped or swapped unseen."""

import os
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import lightmeta
from lightmeta import CheckpointError, ConfigError, OfflineDataModule
from support import stored_logs, trainer


def arrays(actions=None, **others):
    """Twenty steps of a walk, in episodes of five."""
    walk = np.arange(21.0)[:, None] * [1, 2]
    steps = {"obs": walk[:-1], "next_obs": walk[1:], "rewards": np.arange(20.0), "terminals": np.zeros(20)}
    steps["actions"] = np.linspace(-1, 1, 20) if actions is None else actions
    return steps | {"timeouts": np.arange(20) % 5 == 4} | others


def save(folder, steps):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, array in steps.items():
        np.save(Path(folder, name), array)


def everything(data, task=0):
    return data.logs[task].read(np.arange(data.logs[task].episodes[:, 1].sum()))


def corridor(*paths):
    """One-hot cells, without timeouts. Cell 2 is a pit, and the last cell the goal."""
    before, after = (np.concatenate([path[part] for path in paths]) for part in (np.s_[:-1], np.s_[1:]))
    steps = {"obs": np.eye(4)[before], "next_obs": np.eye(4)[after], "terminals": after >= 2}
    save("logs/task", steps | {"actions": after % 2, "rewards": after == 3})


PIT, GOAL = [0, 1, 2], [0, 1, 0, 3]


@pytest.mark.parametrize(
    "paths",
    [
        [PIT, PIT, GOAL, GOAL, PIT, GOAL],
        [PIT, PIT, GOAL],
        [PIT, GOAL, PIT, GOAL],
        [GOAL, GOAL],
        [GOAL, [0, 3]],
    ],
)
def test_a_goals_cell_is_no_end_flag(paths):
    corridor(*paths)
    with pytest.raises(ConfigError, match="set episode_steps"):
        OfflineDataModule("logs")
    data = OfflineDataModule("logs", episode_steps=3)
    assert data.spec.observation_size == 4 and f"in {len(paths)} episodes" in str(data)
    assert everything(data)["terminated"].sum() == len(paths)


def test_a_reset_without_a_flag_ends_an_episode():
    corridor([0, 1, 0, 1], [0, 1, 0, 1, 0, 1], GOAL)
    assert OfflineDataModule("logs", episode_steps=5).logs[0].episodes[:, 1].tolist() == [3, 5, 3]


@pytest.mark.parametrize(
    "values",
    [[20.0, 30.0], [0.0, 1.0, 3.0], [1.0, 2.0], [0, 50, 100], [-1, 0, 1], [[0, 1], [1, 1]], [0, 10**9]],
)
def test_whole_numbers_that_may_be_amounts_are_named(values):
    actions = np.resize(values, (20, np.size(values[0])))
    save("logs/task", arrays(actions))
    with pytest.raises(ConfigError, match=r"actions\.npy holds whole numbers .* set action_bounds"):
        OfflineDataModule("logs")
    data = OfflineDataModule("logs", action_bounds=[actions.min(), actions.max()])
    assert data.spec.to_env_actions(everything(data)["action"]) == pytest.approx(actions)


def test_integers_may_skip_a_choice():
    save("logs/task", arrays(np.resize([0, 1, 3], 20)))
    assert (spec := OfflineDataModule("logs").spec).discrete and spec.action_size == 4


class Motor(gymnasium.Env):
    observation_space, episode_steps = gymnasium.spaces.Box(0, 99, (2,)), 5

    def __init__(self, limit):
        self.action_space = gymnasium.spaces.Box(-limit, limit, (1,))


def in_motor(limit, **settings):
    data = OfflineDataModule("logs", env=f"{__name__}:Motor", env_kwargs={"limit": limit}, **settings)
    return data, data.spec.to_env_actions(everything(data)["action"])[:, 0]


@pytest.mark.parametrize(("limit", "stray"), [(0.5, 0.6), (0.5, 7), (1, -1.2), (3, 1.1), (3, 3.5)])
def test_a_stray_command_rescales_nothing(limit, stray):
    save("logs/task", arrays(actions := np.r_[stray, np.full(19, 0.25)]))
    with pytest.raises(ConfigError, match="Set action_bounds"):
        in_motor(limit)
    data, read = in_motor(limit, action_bounds=[-limit, limit])
    assert read == pytest.approx(actions.clip(-limit, limit))
    assert ("5% of the actions" in str(data)) == (abs(stray) > limit)


@pytest.mark.parametrize(("limit", "logged"), [(3, 3), (0.25, 1)])
def test_plain_units_need_no_setting(limit, logged):
    save("logs/task", arrays(np.linspace(-logged, logged, 20)))
    assert in_motor(limit)[1] == pytest.approx(np.linspace(-limit, limit, 20), abs=1e-6)


def test_settings_that_cannot_apply_are_refused():
    save("own/task", arrays())
    for path, settings, cause in [
        ("own", {"action_bounds": [20, 50]}, "hold none of the actions"),
        ("own", {"vary": {"g": {"choice": [1]}}}, "vary needs an env"),
        (stored_logs(), {"action_bounds": [0, 9]}, "action_bounds cannot be set"),
        (stored_logs(), {"mixing": "relabelling", "mixed_share": 0.1}, "less than an episode"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            OfflineDataModule(path, **settings)
    assert OfflineDataModule(stored_logs(), mixing="auto", mixed_share=0.1).mixing == "none"


class Tiny(Motor):
    dynamics_vary = False

    def sample_task(self, rng):
        return {"gain": 1.0}

    def set_task(self, task):
        pass

    def relabel(self, observation, action, next_observation, task):
        return 1e-6 * task["gain"] * observation[:, 0]


def test_tiny_rewards_are_checked_before_relabelling():
    settings = {"env": f"{__name__}:Tiny", "env_kwargs": {"limit": 1}, "mixing": "relabelling"}
    for gain in (1, 2):
        save(f"logs/goal_{gain}", arrays(rewards=1e-6 * gain * np.arange(20)))
    assert OfflineDataModule("logs", **settings).mixing == "relabelling"
    save("logs/goal_2", arrays(rewards=-1e-6 * np.arange(20)))
    with pytest.raises(ConfigError, match="goal_2 differ"):
        OfflineDataModule("logs", **settings)


def link(name, target):
    try:
        Path(name).symlink_to(Path(target).resolve(), target_is_directory=True)
    except OSError:
        pytest.skip("This account cannot make links.")


def test_linked_and_packed_tasks_equal_plain_ones():
    save("logs/b", arrays()), save("disk/c", arrays()), Path("logs/d").mkdir()
    np.savez_compressed("logs/d/steps", **arrays())
    link("logs/c", "disk/c"), link("logs/again", "logs/b"), link("logs/b/up", "logs")
    save("logs/plots", {"mean": [1]})
    np.savez("logs/plots/curve", rewards=[1])
    data = OfflineDataModule("logs")
    assert [Path(log.name).name for log in data.logs] == ["b", "c", "d"]
    assert f"Not read: {Path('logs/again')}, {Path('logs/plots')}." in str(data)
    for task in (1, 2):
        np.testing.assert_equal(everything(data, task), everything(data))


def two_archives():
    Path("logs/odd").mkdir()
    for name in "ab":
        np.savez(f"logs/odd/{name}", **arrays())


LEFT_OUT = {
    "odd lies among": lambda: Path("logs/odd").mkdir(),
    "odd lies among the tasks": lambda: save("logs/odd", {"task": [1]}),
    "task_2 lies among": lambda: save("logs/task_2", {"notes": [1]}),
    "task.json has a NaN": lambda: Path("logs/task_1/task.json").write_text('{"goal": [NaN, 4]}'),
    "odd is a link to": lambda: link("logs/odd", "unmounted"),
    "odd holds both a.npz and b.npz": two_archives,
    "odd.npz cannot be read": lambda: Path("logs/odd.npz").write_bytes(b"PK"),
    "files beside": lambda: np.savez("logs/odd", **arrays()),
    "a task's files beside": lambda: save("logs", arrays()),
}


@pytest.mark.parametrize("message", LEFT_OUT)
def test_a_task_that_cannot_be_read_is_named(message):
    save("logs/task_1", arrays())
    LEFT_OUT[message]()
    with pytest.raises(ConfigError, match=message):
        OfflineDataModule("logs")


def test_a_file_replaced_in_mid_run_is_noticed_but_a_touched_one_is_not():
    save("logs/task", arrays())
    data = OfflineDataModule("logs")
    os.utime("logs/task/rewards.npy", (1, 1))
    assert everything(data)["reward"].tolist() == list(range(20))
    save("logs/task", {"rewards": np.zeros(20)})
    with pytest.raises(ConfigError, match=r"rewards\.npy has changed"):
        everything(data)


def test_a_run_continues_only_on_its_own_logs():
    def fit(path, steps, **resume):
        data = OfflineDataModule(path, num_envs=2)
        model = lightmeta.SAC(data.spec, hidden_sizes=[4], warmup_steps=0, batch_size=4, capture=False)
        (fitted := trainer(max_steps=steps)).fit(model, data, **resume)
        return fitted

    save("logs/task", arrays())
    fit("logs", 1).save_checkpoint("last.ckpt")
    assert fit(shutil.copytree("logs", "moved"), 2, ckpt_path="last.ckpt").global_step == 2
    save("logs/task", {"rewards": np.ones(20)})
    with pytest.raises(CheckpointError, match="The logs in logs have changed"):
        fit("logs", 2, ckpt_path="last.ckpt")


@pytest.mark.parametrize("flagged", [True, False])
def test_a_step_that_seems_to_lead_to_a_reset_is_left_out_unless_it_terminated(flagged):
    clock, terminals = np.arange(41.0)[:, None] % 10, np.arange(40) == 19
    steps = {
        "obs": clock[:-1],
        "next_obs": clock[1:],
        "actions": np.linspace(-1, 1, 40),
        "terminals": terminals,
    }
    save("logs/task", steps | {"rewards": np.ones(40)} | ({"timeouts": clock[1:, 0] == 0} if flagged else {}))
    with pytest.warns(UserWarning, match="next_obs at an episode's end"):
        data = OfflineDataModule("logs", episode_steps=10)
    assert data.logs[0].episodes.tolist() == [[0, 9], [10, 10], [20, 9], [30, 9]]


def test_a_plant_that_runs_on_across_its_episodes_keeps_every_step():
    save("logs/task", arrays())
    assert OfflineDataModule("logs").logs[0].episodes[:, 1].tolist() == [5] * 4
