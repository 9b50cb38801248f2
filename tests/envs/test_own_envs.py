"""A user's env as a task family: parameters, splits, workers and crashes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import lightmeta
import toys
from lightmeta import ConfigError, TaskDataModule, TrainingError
from lightmeta.agents import Agent
from lightmeta.agents.base import RandomAgent
from lightmeta.cli import main
from lightmeta.envs.adapters.wrappers import import_named
from lightmeta.training.evaluation import score
from support import CASES, RUN, TINY, fit, model_in, refusal, result, same_weights, small_data

GRAVITY = {"g": {"uniform": [2, 20]}}


def play(data, split="test"):
    return data.evaluation_trials(RandomAgent(data.spec), split)


def values(data, split, name):
    return np.array([task[name] for task in data.tasks[split]])


def test_each_distribution():
    vary = {
        "mass": {"uniform": [2, 4]},
        "stiffness": {"log_uniform": [0.01, 100]},
        "unused": {"choice": ["a", 7]},
    }
    data = TaskDataModule("toys:Spring", vary=vary, train_tasks=4000)
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    assert np.quantile(values(data, "train", "mass"), quartiles) == pytest.approx(
        [2, 2.5, 3, 3.5, 4], abs=0.06
    )
    exponents = np.log10(values(data, "train", "stiffness"))
    assert np.quantile(exponents, quartiles) == pytest.approx([-2, -1, 0, 1, 2], abs=0.12)
    assert {task["unused"] for task in data.tasks["train"]} == {"a", 7}
    assert (data.spec.has_tasks, data.spec.episodes_per_trial) == (True, 2)
    reordered = TaskDataModule("toys:Spring", vary=dict(reversed(vary.items())), train_tasks=4000)
    assert reordered.tasks == data.tasks


def test_a_task_reaches_the_env_and_leaves_nothing_behind():
    tasks = [{"stiffness": 3, "mass": 5}, {"lengths[1]": 7, "settings.drag": 9}, {"lengths": 4}, {}]
    data = TaskDataModule("toys:Spring", test_tasks=tasks)
    env, seen = data.family.make(), []
    for task in tasks:
        env.set_task(task)
        seen.append(env.reset()[0].tolist())
    assert seen == [[6, 5, 2, 0], [2, 1, 7, 9], [2, 1, 4, 0], [2, 1, 2, 0]]


def test_envs_share_no_argument_and_scale_what_their_constructor_derived():
    tasks = [{"settings.gain": 2}, {"settings.gain": 5}, {"size": 3, "mass": 2}]
    settings = {"env_kwargs": {"settings": {"gain": 1}}, "vary": {"mass": {"choice": [1], "scale": True}}}
    data = TaskDataModule("toys:Geared", test_tasks=tasks, test_trials=3, **settings)
    assert play(data)["reward"][:, 0].tolist() == [2, 5, 54]


@pytest.mark.parametrize(("scale", "expected"), [(False, 1 / 4), (True, 1 / 8)])
def test_what_a_constructor_derives_from_an_attribute_follows_it(scale, expected):
    class Cart(toys.Toy):
        def __init__(self):
            self.mass = 2.0
            self.inverse_mass = 1 / self.mass

        def apply(self, action):
            return self.inverse_mass, False, {}

    data = TaskDataModule(Cart, vary={"mass": {"choice": [4], "scale": scale}}, test_trials=1)
    assert (play(data)["reward"] == expected).all() and Cart().inverse_mass == 1 / 2


def test_a_task_may_not_change_the_spaces():
    with pytest.raises(TrainingError, match=r"{'reach': 2}. It changes the env's spaces"):
        play(TaskDataModule("toys:Geared", vary={"reach": {"choice": [2]}}))


@pytest.mark.parametrize(
    "settings", [{"test_tasks": [{"goal": [2, 2]}]}, {"test_vary": {"goal": {"uniform": [2, 2]}}}]
)
def test_an_array_stays_an_array(settings):
    assert (play(TaskDataModule("toys:Arrays", **settings))["reward"] == 4).all()


def test_parameters_reach_through_wrappers():
    vary = {"stiffness": {"choice": [4]}, "mass": {"choice": [5]}, "bonus": {"choice": [6]}}
    data = TaskDataModule("toys:WrappedSpring", vary=vary)
    step = play(data)[0, 0]
    assert (step["observation"].tolist(), step["reward"], data.spec.episode_steps) == ([8, 5, 2, 0], 6, 3)


@pytest.mark.parametrize("name", ["g", "l"])
def test_pendulum_swings_by_its_task(name):
    data = TaskDataModule(
        "Pendulum-v1", test_tasks=[{name: 2.0}, {name: 5.0}], test_trials=2, episode_steps=3
    )
    trials = play(data)[:, 0]
    (_, sine, speed), torque = trials["observation"].unbind(1), 2 * trials["action"][:, 0]
    g, length = ({"g": 10, "l": 1} | {name: torch.tensor([2, 5])}).values()
    expected = speed + 0.05 * (1.5 * g / length * sine + 3 * torque / length**2)
    torch.testing.assert_close(trials["next_observation"][:, 2], expected)


def test_mujoco_parameters_are_written_from_the_originals():
    vary = {"model.body_mass": {"uniform": [1, 3], "scale": True}, "model.opt.gravity[2]": {"choice": [-3]}}
    env = TaskDataModule("Hopper-v5", vary=vary).family.make()
    model = env.unwrapped.model
    masses = model.body_mass.copy()
    for factor in (2, 3):
        env.set_task({"model.body_mass": factor, "model.opt.gravity[2]": -3})
        assert model.body_mass == pytest.approx(factor * masses)
        assert model.body_subtreemass[0] == pytest.approx(factor * masses.sum())
    assert model.opt.gravity.tolist() == [0, 0, -3]


def test_test_vary_changes_only_the_test_tasks():
    plain = TaskDataModule("Pendulum-v1", vary=GRAVITY | {"m": {"uniform": [1, 2]}})
    far = TaskDataModule(
        "Pendulum-v1", vary=GRAVITY | {"m": {"uniform": [1, 2]}}, test_vary={"g": {"uniform": [30, 40]}}
    )
    assert (far.tasks["train"], far.tasks["val"], far.spec) == (
        plain.tasks["train"],
        plain.tasks["val"],
        plain.spec,
    )
    assert values(far, "test", "g").min() > 30 and 1 < values(far, "test", "m").mean() < 2
    single = TaskDataModule("Pendulum-v1", test_vary=GRAVITY)
    assert single.spec == TaskDataModule("Pendulum-v1").spec and len(set(values(single, "test", "g"))) == 100


def test_a_built_in_family_varies_its_own_keys():
    goals = values(TaskDataModule("PointRobot", test_vary={"goal": {"uniform": [1, 2]}}), "test", "goal")
    assert goals.shape == (1000, 2) and goals.min() >= 1 and abs(np.corrcoef(goals.T)[0, 1]) < 0.1


def test_an_envs_own_tasks_combine_with_parameters():
    data = TaskDataModule("toys:TwoSides", vary={"episode_steps": {"choice": [1, 2]}})
    assert {tuple(task.values()) for task in data.tasks["train"]} == {(1, 1), (1, 2), (-1, 1), (-1, 2)}
    assert (data.spec.task_size, data.spec.dynamics_vary) == (2, True)


def test_a_list_of_tasks_needs_no_vary():
    tasks = [{"g": 3.7}, {"g": 9.8}]
    data = TaskDataModule("Pendulum-v1", train_tasks=tasks)
    assert data.tasks["train"] == tasks and all(3.7 < task["g"] < 9.8 for task in data.tasks["test"])
    assert (data.spec.task_size, data.spec.episodes_per_trial) == (1, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vary": {"max_sped": {"choice": [1]}}}, "max_sped is not a parameter.*Did you mean max_speed"),
        ({"train_tasks": [{"gravity": 1}]}, "gravity is not a parameter"),
        ({"vary": {"step": {"choice": [1]}}}, "step is code"),
        ({"vary": {"__class__.g": {"choice": [1]}}}, "not a parameter's name"),
        ({"vary": {"action_space.low[3]": {"choice": [1]}}}, "index 3 is out of bounds"),
        ({"vary": {"g": [2, 20]}}, "vary for g must be {uniform"),
        ({"vary": {"g": {"normal": [2, 20]}}}, "vary for g must be {uniform"),
        ({"vary": {"g": {"uniform": [20, 2]}}}, "the lower first"),
        ({"vary": {"g": {"log_uniform": [0, 2]}}}, "above 0"),
        ({"test_vary": {"g": {"choice": []}}}, "test_vary for g needs a list"),
        ({"test_vary": GRAVITY, "test_tasks": [{"g": 1}]}, "Remove one"),
        ({"env": "PointRobot", "vary": GRAVITY}, "vary names g, but this env's tasks look like"),
        ({"env": "GridNavi", "vary": {"goal": {"uniform": [0, 4]}}}, "not a cell"),
        ({"env": "toys:Geared", "vary": {"settings.gain": {"choice": [2]}}}, "shared by all copies"),
        (
            {"env": "toys:Spring", "vary": {"observation_space.dtype": {"choice": [2]}}},
            "shared by all copies",
        ),
        ({"env": "toys:Geared", "vary": {"unwrapped": {"choice": [2]}}}, "unwrapped cannot be set"),
        ({"env": "toys.py:Geared"}, "write toys:Geared"),
        ({"env": "PointRobot", "workers": 2}, "batched in torch"),
        ({"env": "toys:Faulty"}, "cannot be made. TypeError.*fault"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        TaskDataModule(**{"env": "Pendulum-v1"} | settings)


@pytest.mark.parametrize(
    "case", ["sac", "dqn", "ppo", "pearl", "rl2", "varibad", "varibad-sac", "iqn", "dreamer"]
)
def test_every_kind_of_method_trains_on_varied_tasks(case):
    name, _, settings = CASES[case]
    env, vary = (
        ("CartPole-v1", {"length": {"uniform": [0.2, 1]}}) if case == "dqn" else ("Pendulum-v1", GRAVITY)
    )
    data = small_data(env, vary=vary, test_tasks=10)
    fit(model := getattr(lightmeta, name)(data.spec, **settings), data, 64).test(model, data, verbose=False)
    assert model.updates > 0 and model.scores["test"].returns.shape == (10, 2)


def test_float64_and_raw_units():
    class Extremes(Agent):
        def act(self, state, observation, *, deterministic):
            return torch.tensor([[-1.0], [1.0]])

    data = TaskDataModule("toys:Pump", test_tasks=[{"flow": 0}] * 2, test_trials=2, episodes_per_trial=1)
    trials = data.evaluation_trials(Extremes())
    assert trials["reward"][:, 0].tolist() == pytest.approx([-0.7, -5000.3], abs=1e-3)
    assert trials["observation"][0, :, 0].tolist() == [100e3, 101e3, 102e3, 103e3]


def test_pearl_adapts_in_raw_units_with_the_shipped_config():
    main(
        [
            "fit",
            "--config=pearl.yaml",
            "--data.env=toys:Pump",
            "--trainer.limit_val_batches=0",
            "--total_steps=15000",
        ]
    )
    # Without context, the best is a gap of 750 in each of 4 steps.
    assert result(Path("runs/pearl/seed-0"))["returns_by_episode"][1] > -2000


def test_the_automatic_discount_follows_the_episode():
    discounts = [
        lightmeta.SAC(TaskDataModule("toys:Slide", episode_steps=steps).spec, discount="auto").discount
        for steps in (2, 20, 200, 1000)
    ]
    assert discounts == [0.5, 0.8, 0.98, 0.99]


def test_a_protocol_scores_each_of_its_episodes_from_the_adapted_memory():
    class Counting(Agent):
        def initial_state(self, batch_size, device):
            return {"steps": torch.zeros(batch_size, 1)}

        def act(self, state, observation, *, deterministic):
            return state["steps"] / 10

        def observe(self, state, experience):
            return {"steps": state["steps"] + 1}

    tasks = [{"episodes": [1, 2]}, {"episodes": [2, 3]}, {"episodes": [3, 5]}]
    data = TaskDataModule("toys:Protocol", test_tasks=tasks, test_trials=3)
    scores = score(data.evaluation_trials(Counting()))
    assert scores.returns[0].tolist() == pytest.approx([0.1, 0.5, 0.9, 0.9, 0.9])
    assert scores.success.tolist() == pytest.approx([0, 1 / 3, 2 / 3])
    assert play(data, "val").shape[1] == 4


@pytest.mark.parametrize(("env", "vary"), [("toys:Wide", None), ("Pendulum-v1", GRAVITY)])
def test_workers_change_no_result(env, vary):
    here, there = (small_data(env, vary=vary, workers=workers) for workers in (0, 3))
    before = set(psutil.Process().children())
    assert (play(here).exclude("success") == play(there).exclude("success")).all()
    assert len(set(psutil.Process().children()) - before) >= 3
    there.teardown("test")
    assert len(set(psutil.Process().children()) - before) < 3


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("crash", 0, r"in step, in the task {'size': 2}. ValueError: the gearbox broke \(toys.py, line"),
        ("crash", 2, r"in step, in the task {'size': 2}. ValueError: the gearbox broke \(toys.py, line"),
        ("die", 2, r"died with status 9, in one of the tasks \[{'size': 2}\]"),
        ("nan", 0, r"NaN or infinite reward in the task {'size': 2}"),
    ],
)
def test_a_crash_names_its_task(fault, workers, message):
    tasks, settings = [{"size": 0}, {"size": 2}], {"fault": fault, "limit": 1}
    data = TaskDataModule(
        "toys:Faulty", env_kwargs=settings, test_tasks=tasks, test_trials=2, workers=workers
    )
    with pytest.raises(TrainingError, match=message):
        play(data)
    data.teardown("test")


def test_a_crash_loses_no_checkpoint(capsys):
    Path("tiny.yaml").write_text(TINY)
    command = ["fit", "--config=tiny.yaml", "--data.env=toys:Faulty", "--data.env_kwargs={fault: broken}"]
    main(command)
    saved = (RUN / "checkpoints/last.ckpt").read_bytes()
    Path("broken").touch()
    assert "the gearbox broke" in refusal(capsys, *command, "--total_steps=400")
    assert (RUN / "checkpoints/last.ckpt").read_bytes() == saved
    Path("broken").unlink()
    main([*command, "--total_steps=400", "--data.workers=2"])
    main([*command, "--total_steps=400", "--trainer.default_root_dir=whole"])
    assert same_weights(model_in(RUN), model_in("whole"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("whole_group", [True, False])
def test_workers_end_with_their_run(whole_group):
    Path("tiny.yaml").write_text(TINY)
    command = [sys.executable, "-m", "lightmeta", "fit", "--config=tiny.yaml", "--total_steps=1e9"]
    with subprocess.Popen([*command, "--data.workers=2"], start_new_session=True) as run:
        while not (RUN / "metrics.csv").exists() and run.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(run.pid).children()
        os.killpg(run.pid, signal.SIGTERM) if whole_group else run.kill()
        assert run.wait(timeout=60) == (128 + signal.SIGTERM if whole_group else -signal.SIGKILL)
    _, left = psutil.wait_procs(workers, timeout=5)
    assert len(workers) >= 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in left)
    assert (RUN / "checkpoints/last.ckpt").exists() == whole_group


def test_the_working_folder_comes_before_earlier_ones(monkeypatch):
    home = Path.cwd()
    for folder in ("first", "second"):
        Path(folder).mkdir()
        Path(folder, "moved.py").write_text(f"where = {folder!r}")
    for folder in ("first", "second", "first"):
        monkeypatch.chdir(home / folder)
        assert import_named("moved:where", "env") == folder
        del sys.modules["moved"]
