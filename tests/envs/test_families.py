import itertools
import math
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from lightmeta import ConfigError, TaskDataModule
from lightmeta.agents.base import RandomAgent
from lightmeta.catalog import FAMILIES
from lightmeta.envs.families.search import best_search


def walk(name, task, actions, **kwargs):
    env = gymnasium.make(f"lightmeta/{name}-v0", **kwargs)
    env.unwrapped.set_task(task)
    env.reset(seed=0)
    steps = [env.step(action if np.isscalar(action) else np.float32(action)) for action in actions]
    return np.array([step[0] for step in steps]), [step[1] for step in steps]


@pytest.mark.parametrize("name", FAMILIES)
def test_gymnasium_accepts_the_env(name):
    if name.startswith("MetaWorld"):
        pytest.importorskip("metaworld")
    if name in ("MetaWorldML10", "MetaWorldML45"):
        pytest.skip("shares ML1's class, and takes a minute to make its goals")
    env = gymnasium.make(f"lightmeta/{name}-v0").unwrapped
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Box observation space m.* is -?infinity")
        check_env(env, skip_render_check=True)
    env.set_task(task := env.sample_task(np.random.default_rng(1)))
    env.reset()
    steps = TaskDataModule(name).spec.episode_steps
    ends = [env.step(env.action_space.sample())[2:4] for _ in range(steps)]
    terminated, truncated = zip(*ends, strict=True)
    assert truncated == (False,) * (steps - 1) + (True,)
    falls = name in ("AntDir", "HumanoidDir", "WalkerRandParams", "HopperRandParams")
    assert falls or terminated == (
        truncated if name in ("BernoulliBandit", "PassiveTMaze") else (False,) * steps
    )
    assert env.task == task


@pytest.mark.parametrize(
    "name", ["GoalSequence", "SparsePointRobot", "SemiCircle", "Wind", "EscapeRoom", "GridNavi", "TwoRooms"]
)
def test_the_batched_family_equals_its_gymnasium_env(name):
    data = TaskDataModule(name, test_tasks=3, test_trials=3, episodes_per_trial=1)
    trials = data.evaluation_trials(RandomAgent(data.spec))
    for task, trial in zip(data.tasks["test"], trials, strict=True):
        positions, rewards = walk(name, task, data.spec.to_env_actions(trial["action"].numpy()))
        np.testing.assert_allclose(positions, trial["next_observation"], atol=1e-5)
        np.testing.assert_allclose(rewards, trial["reward"], atol=1e-5)


def test_point_rewards():
    positions, rewards = walk("PointRobot", {"goal": [0.5, -0.5]}, [[1, 0], [5, -0.5]])
    assert positions[1] - positions[0] == pytest.approx([0.1, -0.05], abs=1e-6)
    assert rewards[1] == pytest.approx(-math.dist(positions[1], [0.5, -0.5]))
    up = [[0, 0.9]] * 10
    assert walk("SparsePointRobot", {"goal": [0, 1]}, up)[1] == pytest.approx([0] * 8 + [0.81, 0.9])
    assert walk("SemiCircle", {"goal": [0, 1]}, up)[1] == [0] * 8 + [1, 1]


def test_a_goal_sequence_pays_each_goal_in_its_turn():
    task = {"goals": [[1, 0], [0, -0.5], [0.3, 0.4]], "switches": [2, 3]}
    positions, rewards = walk("GoalSequence", task, [[0, 0]] * 4 + [[1, 1]])
    assert rewards == pytest.approx([-1, -1, -0.5, -0.5, -math.hypot(0.2, 0.3)])
    assert positions[-1] == pytest.approx([0.1, 0.1])


def test_wind_adds_to_the_move():
    positions, rewards = walk("Wind", {"wind": [0.05, 0.02]}, [[-0.5, 0.8]] * 10)
    assert positions[-1] == pytest.approx([0, 1], abs=1e-5)
    assert rewards == [0] * 9 + [1]


def test_only_the_door_leads_out_of_the_escape_room():
    positions, rewards = walk("EscapeRoom", {"door": 0.5}, [[0, 0.9]] * 15)
    assert (positions[-1].tolist(), sum(rewards)) == (pytest.approx([0, 0.99]), 0)
    assert walk("EscapeRoom", {"door": math.pi / 2 + 0.19}, [[0, 0.9]] * 15)[1] == [0] * 11 + [1] * 4


def test_a_risky_move_is_double_and_sometimes_costly():
    positions, rewards = walk("RiskyPoint", {"goal": [1, 0]}, [[1, 0, 0], [1, -1, 0.01]])
    np.testing.assert_allclose(positions, [[0.1, 0], [0.3, -0.2]], atol=1e-6)
    for third, expected in [(1, {-1: 0.9, -3: 0.1}), (-1, {-1: 1})]:
        rewards = walk("RiskyPoint", {"goal": [1, 0]}, [[0, 0, third]] * 2000, episode_steps=2000)[1]
        assert {reward: rewards.count(reward) / 2000 for reward in rewards} == pytest.approx(
            expected, abs=0.02
        )


def test_the_goal_is_drawn_only_where_it_is_not_hidden():
    (hidden,), (drawn,) = (
        walk(name, {"goal": [0.9, -0.9]}, [[0, 0]])[0] for name in ("PixelPointRobot", "PixelReach")
    )
    assert hidden.dtype == np.uint8 and not hidden[..., 1:].any()
    assert np.array_equal(hidden[..., 0], drawn[..., 0])
    assert np.unravel_index(drawn[..., 1].argmax(), (32, 32)) == (26, 26)


def test_grid_moves_and_walls():
    positions, rewards = walk("GridNavi", {"goal": [2, 1]}, [4, 3, 2, 2, 1, 0, 3])
    assert positions.tolist() == [[0, 0], [0, 0], [1, 0], [2, 0], [2, 1], [2, 1], [2, 0]]
    assert rewards == pytest.approx([-0.1] * 4 + [1, 1, -0.1])
    assert walk("TwoRooms", {"goal": [9, 4]}, [2] * 6)[0][-1].tolist() == [6, 2]
    assert walk("TwoRooms", {"goal": [9, 4]}, [1] + [2] * 6)[0][-1].tolist() == [4, 3]


def test_cheetah_rewards():
    action = [[0.5] * 6] * 3
    forward, backward = (walk("CheetahDir", {"direction": sign}, action)[1][-1] for sign in (1, -1))
    cost, velocity = 0.05 * 6 * 0.25, (forward - backward) / 2
    assert forward + backward == pytest.approx(-2 * cost)
    observations, rewards = walk("CheetahVel", {"velocity": 2.0}, action)
    assert rewards[-1] == pytest.approx(-abs(velocity - 2) - cost)
    assert observations.shape == (3, 20)


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        ("GridNavi", {"oracle": 44.286, "Bayes-optimal": 37.214, "task-blind": -3.067}, 0.001),
        ("TwoRooms", {"oracle": 44.16, "Bayes-optimal": 34.48}, 0.001),
        ("PointRobot", {"oracle": 3 * -5.17, "task-blind": 3 * -15.9}, 1),
        ("SparsePointRobot", {"oracle": 3 * 13.38}, 0.3),
        ("SemiCircle", {"oracle": 107.2}, 0.3),
        ("Wind", {"oracle": 62.2}, 1),
        ("HiddenArm", {"oracle": 10, "Bayes-optimal": 9.5, "task-blind": 5}, 0),
        ("RiskyPoint", {"oracle": 2 * -(2.1 + 0.8), "cautious oracle": 2 * -4.5}, 0.15),
        ("PixelReach", {"oracle": -5.17, "task-blind": -15.9}, 0.5),
    ],
)
def test_reference_returns(name, expected, tolerance):
    references = TaskDataModule(name).reference_scores()
    found = {key: references[key].summary()["return"] for key in expected}
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("steps", "episodes"), [(2, 3), (3, 2), (6, 1)])
def test_the_search_equals_brute_force(steps, episodes):
    # A path of 7 cells. The start is not in the middle, so the order of the search matters.
    successors = np.array([[cell, max(cell - 1, 0), min(cell + 1, 6)] for cell in range(7)])
    start, goals = 2, [0, 1, 4, 5, 6]

    def paid_steps(route):
        total = 0
        for goal in set(goals) & set(route):
            episode, step = divmod(route.index(goal), steps)
            total += steps - step + (episodes - 1 - episode) * (steps + 1 - abs(goal - start))
        return total

    walks = [
        list(itertools.accumulate(actions, lambda cell, action: successors[cell, action], initial=start))[1:]
        for actions in itertools.product(range(3), repeat=steps)
    ]
    routes = (list(itertools.chain(*each)) for each in itertools.product(walks, repeat=episodes))
    assert paid_steps(best_search(successors, start, goals, steps, episodes)) == max(map(paid_steps, routes))


def test_semi_circle_starts_at_the_origin_unless_asked():
    for kwargs, moves in [({}, False), ({"start": "random"}, True)]:
        data = TaskDataModule("SemiCircle", env_kwargs=kwargs, test_tasks=5, test_trials=5)
        assert bool(data.evaluation_trials(RandomAgent(data.spec))["observation"][:, 0].any()) == moves


def test_making_and_sampling_leave_global_randomness_alone():
    before = np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    for name in FAMILIES:
        if not name.startswith("MetaWorld"):
            TaskDataModule(name)
    assert (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("task", [{"goal": [1]}, {"gaol": [1, 2]}, {"goal": [7, 7]}, {"goal": [0.5, 1]}])
def test_a_task_that_does_not_fit_is_refused(task):
    with pytest.raises(ConfigError, match="The task"):
        TaskDataModule("GridNavi", test_tasks=[task])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # The greatest of five uniform chances is 5/6 on average.
        (
            "BernoulliBandit",
            {"oracle": pytest.approx(50 / 6, abs=0.07), "task-blind": pytest.approx(5, abs=0.1)},
        ),
        ("PassiveTMaze", {"oracle": 1, "task-blind": 0.5}),
        ("DarkRoom", {"oracle": pytest.approx(16.54, abs=0.005), "task-blind": pytest.approx(20 / 81)}),
    ],
)
def test_the_references_of_the_memory_benchmarks(name, expected):
    scores = TaskDataModule(name).reference_scores()
    assert {name: each.returns.mean().item() for name, each in scores.items()} == expected


def test_the_t_maze_shows_its_cue_once_and_charges_for_delay():
    seen, rewards = walk("PassiveTMaze", {"arm": -1}, [0, 0, 3], episode_steps=3)
    assert (seen.tolist(), rewards) == ([[0, 0], [1, 0], [1, -1]], [0, 0, 1])
    assert walk("PassiveTMaze", {"arm": -1}, [0, 0, 1], episode_steps=3)[1] == [0, 0, 0]
    assert walk("PassiveTMaze", {"arm": 1}, [1, 0, 0], episode_steps=3)[1] == [-0.5, -0.5, 0]
    env = gymnasium.make("lightmeta/PassiveTMaze-v0")
    env.unwrapped.set_task({"arm": -1})
    assert env.reset()[0].tolist() == [0, -1]


def test_a_tabular_mdp_follows_its_tables():
    data = TaskDataModule("TabularMDP", test_tasks=[{"seed": "7"}], test_trials=1000)
    table = data.family.task_tensor(data.tasks["test"], 0, "cpu")[0]
    trials = data.evaluation_trials(RandomAgent(data.spec))
    assert (trials["observation"][trials["episode_start"]].argmax(-1) == 0).all() and trials.shape[1] == 100
    steps = trials[(trials["observation"][..., 0] == 1) & (trials["action"][..., 2] == 1)]
    np.testing.assert_allclose(steps["next_observation"].mean(0), table[0, 2, :-1], atol=0.03)
    assert torch.stack(torch.std_mean(steps["reward"])).tolist() == pytest.approx(
        [1, float(table[0, 2, -1])], abs=0.07
    )
    many = data.family.task_tensor(TaskDataModule("TabularMDP").tasks["test"], 0, "cpu").numpy()
    assert [many[..., -1].mean(), many[..., -1].std(), many[..., 0].var()] == pytest.approx(
        [1, 1, 9 / 1100], rel=0.05
    )
