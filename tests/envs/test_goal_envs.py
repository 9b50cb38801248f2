"""The goal families, and hindsight in replay."""

import gymnasium
import numpy as np
import pytest
import torch

from lightmeta import ConfigError, OfflineDataModule, TaskDataModule
from lightmeta.agents.base import RandomAgent
from lightmeta.cli import main
from lightmeta.envs.families.goals import UWall
from lightmeta.replay import Replay
from support import COLLECT, small_data, steps_of


@pytest.mark.parametrize(
    ("start", "action", "end"),
    [
        ([0, -0.25], [0.5, -1], [0, -0.25]),
        ([0, -0.35], [0, 1], [0, -0.35]),
        ([0.45, 0.2], [1, 0], [0.45, 0.2]),
        ([-0.55, 0.2], [1, 1], [-0.55, 0.2]),
        ([0.45, -0.25], [1, -1], [0.45, -0.25]),
        ([0.45, 0.48], [1, 1], [0.55, 0.58]),
        ([0.56, -0.26], [-1, -1], [0.46, -0.36]),
        ([0.95, 0], [3, 0.5], [1, 0.05]),
    ],
)
def test_a_move_through_the_wall_is_cancelled(start, action, end):
    env = gymnasium.make("lightmeta/UWall-v0")
    env.unwrapped.set_task({"start": start, "goal": [0.5, 0.65]})
    env.reset()
    observation, reward, _, _, info = env.step(np.float32(action))
    assert observation["achieved_goal"] == pytest.approx(end) == observation["observation"]
    assert observation["desired_goal"] == pytest.approx([0.5, 0.65])
    assert reward == info["success"] - 1 == (0 if end[1] > 0.5 else -1)


def test_the_cup_is_left_only_through_its_mouth():
    family, state = UWall(), torch.zeros(2000, 2)

    def inside(state):
        return (state[:, 0] >= -0.5) & (state[:, 0] < 0.5) & (state[:, 1] >= -0.3) & (state[:, 1] < 0.5)

    # Full steps from the origin land on the wall itself, to within rounding.
    for _ in range(200):
        before, state = state, family.move(state, torch.randint(-1, 2, (2000, 2)).float(), None)
        assert (torch.maximum(before, state)[inside(before) != inside(state), 1] > 0.49).all()
    assert (state[:, 1] < -0.4).any()


def test_heading_straight_solves_the_plane_and_fails_the_hard_test():
    plane, wall = (TaskDataModule(name) for name in ("GoalPoint", "UWall"))
    assert plane.reference_scores()["straight"].success.mean() == 1
    assert wall.reference_scores()["straight"].success.mean() == 0
    starts, goals = (np.array([task[key] for task in wall.tasks["test"]]) for key in ("start", "goal"))
    assert (np.abs(starts) <= [0.3, 0.2]).all() and (np.abs(goals - [0, -0.7]) <= [0.3, 0.2]).all()
    rng = np.random.default_rng(0)
    assert np.ptp([wall.sample_task(rng)["start"] for _ in range(200)], axis=0).min() > 1.9


def test_images_show_the_robot_the_goal_and_the_floor():
    tasks = [{"start": [0.7, -0.2], "goal": [-0.9, 0.6], "floor": [0.2, 0.8]}]
    data = small_data("UWall", env_kwargs={"image_size": 16, "varied_floor": True}, test_tasks=tasks)
    first = data.evaluation_trials(RandomAgent(data.spec))["observation"][0, 0]
    for key, place in [
        ("observation", [0.7, -0.2]),
        ("achieved_goal", [0.7, -0.2]),
        ("desired_goal", [-0.9, 0.6]),
    ]:
        image = first[data.spec.columns(key)]
        assert data.family.position(image).tolist() == pytest.approx(place, abs=0.005)
        assert image.view(16, 16, 3)[0, -1].tolist() == [0, 51, 204] and not image.view(16, 16, 3)[9, 7].any()
    with pytest.raises(ConfigError, match="Set image_size too"):
        UWall(varied_floor=True)


@pytest.mark.parametrize("size", [None, 16])
def test_compute_reward_agrees_with_step(size):
    env = gymnasium.make("lightmeta/GoalPoint-v0", image_size=size).unwrapped
    env.set_task({"start": [0, 0], "goal": [0.25, 0]})
    env.reset()
    observations, rewards, *_ = zip(*(env.step(np.float32([1, 0])) for _ in range(4)), strict=True)
    goals = (np.array([each[key] for each in observations]) for key in ("achieved_goal", "desired_goal"))
    assert env.compute_reward(*goals, {}).tolist() == list(rewards) == [-1, 0, 0, -1]


@pytest.fixture
def replay():
    """Observations count steps. The episodes are 10 to 12, 13 and 14, and 20 to 23; the ring has wrapped."""
    spec = small_data("toys:Peak", episodes_per_trial=2).spec
    replay, counts = Replay(spec, 10, torch.device("cpu")), torch.arange(8.0).view(1, 8, 1)
    for first, starts, length in [(0, [0], 4), (10, [0, 3], 5), (20, [0], 4)]:
        flags = {"episode_start": [np.isin(range(8), starts)], "valid": [np.arange(8) < length]}
        flags = {name: np.array(value) for name, value in flags.items()}
        replay.add(steps_of((1, 8), observation=first + counts, **flags), torch.tensor([-1]))
    return replay


def pairs(first, second):
    return set(zip(first.observation.flatten().tolist(), second.observation.flatten().tolist(), strict=True))


def test_hindsight_is_any_later_step_of_the_same_episode(replay):
    episodes = [range(10, 13), range(13, 15), range(20, 24)]
    later = {(first, second) for each in episodes for first in each for second in each if second >= first}
    assert pairs(*replay.sample_hindsight(3000)) == later
    assert pairs(*replay.sample_hindsight(3000, within=2)) == {(a, b) for a, b in later if b - a < 2}


def test_windows_and_episodes_stay_within_an_episode(replay):
    windows, first = replay.windows_up_to(replay.sample_places(500), 2)
    assert pairs(windows[:, 0], windows[:, 1]) == {
        *[(10, 10), (10, 11), (11, 12), (13, 13), (13, 14)],
        *[(20, 20), (20, 21), (21, 22), (22, 23)],
    }
    assert {start for start, step in pairs(first, windows[:, 1]) if step in (13, 14)} == {13}
    episodes = replay.episodes_around(replay.sample_places(500))
    shown = (episodes.observation[..., 0] * episodes.valid).unique(dim=0).tolist()
    assert shown == [[10, 11, 12, 0], [13, 14, 0, 0], [20, 21, 22, 23]]


def test_collect_takes_a_goal_family():
    main([*COLLECT[:-1], "--data.env=GoalPoint", "--data.train_tasks=2", "--out=logs"])
    assert OfflineDataModule("logs").spec.has_goals
