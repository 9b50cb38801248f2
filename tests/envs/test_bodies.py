"""The MuJoCo families, against Gymnasium's own envs where those compute the same."""

import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from lightmeta import TaskDataModule
from lightmeta.catalog import shipped_configs
from lightmeta.cli import main
from support import result


def walk(name, task=None, steps=12, **kwargs):
    """Each step's action, observation, reward, termination and info, from one seed."""
    env = gymnasium.make(f"lightmeta/{name}-v0" if task else name, **kwargs).unwrapped
    if task:
        env.set_task(task)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(steps)]
    observations, rewards, terminated, _, infos = zip(*map(env.step, actions), strict=True)
    info = {key: np.array([each[key] for each in infos]) for key in infos[0]}
    return np.square(actions).sum(1), np.array(observations), np.array(rewards), terminated, info


def test_ant_dir():
    effort, observations, rewards, terminated, _ = walk("AntDir", {"direction": math.pi / 2}, 60)
    _, theirs, _, ends, info = walk("Ant-v5", steps=60, exclude_current_positions_from_observation=False)
    assert observations == pytest.approx(theirs[:, 2:29]) and terminated == ends
    expected = np.diff(theirs[:, 1]) / 0.05 + (1 - 0.5 * effort + info["reward_contact"])[1:]
    assert rewards[1:] == pytest.approx(expected, abs=1e-5) and info["reward_contact"].any()
    assert TaskDataModule("AntDir").tasks["train"] == [{"direction": 0}, {"direction": math.pi}]
    assert len(TaskDataModule("AntDir", env_kwargs={"directions": "any"}).tasks["train"]) == 100


def test_an_ant_that_is_blind_to_one_radian_still_earns_its_cosine():
    tasks = TaskDataModule("AntDir", env_kwargs={"directions": "radian"}).tasks["test"]
    assert tasks == [{"direction": 1}, {"direction": -1}]
    only_speed = {"healthy_reward": 0, "ctrl_cost_weight": 0, "contact_cost_weight": 0}
    left, right, ahead = (walk("AntDir", task, **only_speed)[2] for task in (*tasks, {"direction": 0}))
    assert (left + right) / 2 == pytest.approx(math.cos(1) * ahead)


def test_a_miswired_cheetah_is_the_plain_one_under_other_commands():
    ours, plain = (gymnasium.make(f"lightmeta/Cheetah{name}-v0").unwrapped for name in ("Miswired", "Dir"))
    ours.set_task({"signs": [-1, 1, 1, 1, 1, -1], "swapped": 1})
    plain.set_task({"direction": 1})
    ours.reset(seed=0), plain.reset(seed=0)
    wired, meant = ours.step(np.arange(1, 7) / 10), plain.step(np.array([-4, 5, 6, 1, 2, -3]) / 10)
    assert wired[0] == pytest.approx(meant[0]) and wired[1] == pytest.approx(meant[1])
    assert len({repr(ours.sample_task(np.random.default_rng(seed))) for seed in range(2000)}) == 128


def test_ant_goal_feels_its_contacts():
    effort, observations, rewards, _, _ = walk("AntGoal", {"goal": [2, -1]})
    contacts = observations[:, 29:]
    expected = (
        -np.abs(observations[:, :2] - [2, -1]).sum(1) - 0.1 * effort - 5e-4 * np.square(contacts).sum(1)
    )
    assert rewards == pytest.approx(expected) and contacts.shape[1] == 84 and np.abs(contacts).max() == 1
    radii = [math.hypot(*task["goal"]) for task in TaskDataModule("AntGoal", train_tasks=2000).tasks["train"]]
    assert max(radii) <= 3 and np.median(radii) == pytest.approx(3 / 2**0.5, abs=0.06)


@pytest.mark.parametrize(("goal", "paid"), [([0, 0], 1), ([0, 1], 0)])
def test_ant_semi_circle(goal, paid):
    effort, observations, rewards, _, info = walk("AntSemiCircle", {"goal": goal}, 1)
    assert (rewards, info["success"], observations.shape) == (
        pytest.approx(paid - 0.1 * effort),
        paid,
        (1, 29),
    )
    assert info["dense_reward"] == pytest.approx(-np.abs(observations[0, :2] - goal).sum() - 0.1 * effort)


def test_humanoid_dir():
    _, observations, rewards, terminated, _ = walk("HumanoidDir", {"direction": 0}, 30)
    _, _, theirs, ends, info = walk("Humanoid-v5", steps=30)
    # Gymnasium withholds the bonus of 5 once it has fallen.
    assert rewards == pytest.approx(theirs + 5 - info["reward_survive"], abs=1e-5)
    assert observations.shape[1] == 376 and terminated == ends and any(ends)


@pytest.mark.parametrize(
    ("name", "plain"), [("WalkerRandParams", "Walker2d-v5"), ("HopperRandParams", "Hopper-v5")]
)
def test_random_parameters(name, plain):
    env, original = gymnasium.make(f"lightmeta/{name}-v0").unwrapped, gymnasium.make(plain).unwrapped.model
    for seed in (1, 2):
        env.set_task(task := env.sample_task(np.random.default_rng(seed)))
        for key, factors in task.items():
            assert getattr(env.model, key) == pytest.approx(getattr(original, key) * factors)
            assert np.abs(np.log(factors)).max() <= 3 * math.log(1.3 if key == "dof_damping" else 1.5)
    ours, theirs = (
        walk(name, {key: np.ones_like(value) for key, value in task.items()}, 40),
        walk(plain, steps=40),
    )
    assert ours[1] == pytest.approx(theirs[1]) and ours[3] == theirs[3]
    assert ours[2] == pytest.approx(theirs[2] + 1 - theirs[4]["reward_survive"], abs=1e-5)
    assert not np.allclose(walk(name, task, 40)[1], theirs[1])


@pytest.mark.slow
@pytest.mark.parametrize("config", [name for name in shipped_configs() if name.startswith("paper/")])
def test_a_paper_config_trains_and_tests(config):
    short = ["--data.episode_steps=8", "--data.num_envs=2", "--data.val_tasks=1", "--data.test_tasks=2"]
    short += ["--model.warmup_steps=0", "--model.replay_capacity=1000", "--trainer.max_steps=2"]
    main(["fit", f"--config={config}", *short, "--trainer.default_root_dir=run"])
    assert (
        result(Path("run"))["updates"] == 2 and np.isfinite(result(Path("run"))["returns_by_episode"]).all()
    )
