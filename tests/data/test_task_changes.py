"""Tasks that change in mid-trial, that are shown, and that cover a range."""

import gymnasium
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lightmeta
from lightmeta import ConfigError, Steps
from lightmeta.agents import Agent
from lightmeta.envs.adapters.transplant import transplant
from lightmeta.storage.checkpoint import check_format
from support import RELEASED, small_data

GAINS = {"gain": {"uniform": [1, 3]}}


class Pushing(Agent):
    def __init__(self, size=1):
        super().__init__()
        self.size = size

    def act(self, state, observation, *, deterministic):
        return torch.ones(len(observation), self.size)


def played(data, agent=None):
    try:
        return Steps.from_trials(data.evaluation_trials(agent or Pushing(data.spec.action_size)))
    finally:
        data.teardown("test")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_constructors_argument_changes_in_mid_episode_and_the_state_stays(workers):
    data = small_data("toys:Cart", vary=GAINS, task_change_steps=5, episode_steps=25, workers=workers)
    trials = played(data)
    assert_close(trials.next_observation - trials.observation, trials.task, atol=1e-4, rtol=0)
    assert trials.task_start[:, 1:].mean().item() == pytest.approx(1 / 5, abs=0.04)
    assert {*trials.task.flatten().tolist()} <= {np.float32(task["gain"]) for task in data.tasks["test"]}


def test_an_attribute_and_a_batched_family_change_too():
    trials = played(small_data("toys:Spring", vary={"mass": {"uniform": [1, 3]}}, task_change_steps=2))
    assert trials.task_start[:, 1:].any() and torch.equal(trials.next_observation[..., 1:2], trials.task)
    trials = played(small_data("PointRobot", task_change_steps=2))
    assert trials.task_start[:, 1:].any()
    assert_close(trials.reward, -(trials.next_observation - trials.task).norm(dim=-1))


class Carts(gymnasium.vector.SyncVectorEnv):
    def __init__(self, num_envs):
        from toys import Cart

        super().__init__([Cart] * num_envs)

    def sample_task(self, rng):
        return {"reach": rng.uniform(1, 3)}

    def set_tasks(self, tasks):
        self.set_attr("reach", [task["reach"] for task in tasks])


def test_a_vector_env_changes_its_tasks_and_reports_its_info():
    data = small_data(Carts, task_change_steps=2)
    trials = data.evaluation_trials(Pushing())
    assert_close(trials["next_observation"] - trials["observation"], trials["task"])
    assert_close(trials["info.place"].float(), trials["next_observation"][..., 0])
    assert {name for name in trials.keys() if "info" in name} == {"info.place", "info.motor.hot", "info.late"}  # noqa: SIM118
    assert trials["info.late"][0].nan_to_num().tolist() == [0, 0, 0, 7] * 2


def test_every_agent_meets_the_same_changes_and_the_oracle_is_told_of_them():
    data = small_data("PointRobot", task_change_steps=100, episode_steps=100, test_tasks=50)
    wandering = lightmeta.agents.base.RandomAgent(data.spec)
    assert torch.equal(played(data).task, played(data, wandering).task)
    # Heading for a stale goal would cost about 0.5 in most steps.
    assert data.reference_scores()["oracle"].returns.mean() > -10


def test_only_what_the_arguments_decide_is_moved():
    class Robot:
        def __init__(self, length):
            self.tip, self.arm, self.noise = (
                length,
                {"links": [length, 1.0], "motors": [{"arm": torch.tensor(length)}]},
                np.random.rand(),
            )

    running = Robot(1)
    running.tip, noise = 0.3, running.noise
    transplant(running, Robot(1), Robot(2))
    assert vars(running) == {"tip": 0.3, "arm": {"links": [2, 1.0], "motors": [{"arm": 2}]}, "noise": noise}


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        ("toys:Sealed", {"task_change_steps": 3, "vary": GAINS | {"mass": GAINS["gain"]}}, "a new gain only"),
        ("toys:Latched", {"task_change_steps": 3}, "only when it is reset"),
        ("toys:Cart", {"task_change_steps": 3}, "tasks that differ"),
        ("toys:TwoSides", {"task_change_steps": 0}, "task_change_steps"),
        ("toys:Cart", {"show_task": True}, "tasks that differ"),
        ("toys:Cart", {"vary": {"gain": {"integer": [1, 2.5]}}}, "whole numbers"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        small_data(env, **settings)


def test_a_range_gets_fresh_training_tasks_and_many_test_tasks():
    tasks = small_data("toys:Cart", vary={"gain": {"integer": [1, 3]}}).tasks
    assert (tasks["train"], len(tasks["val"]), len(tasks["test"])) == (None, 20, 100)
    assert {repr(task["gain"]) for task in tasks["test"]} == {"1", "2", "3"}
    assert len(small_data("toys:Cart", vary={"gain": {"choice": [1, 3]}}).tasks["train"]) == 40
    assert len(small_data("toys:Cart", vary=GAINS, test_tasks=3).tasks["test"]) == 3


def test_a_run_of_format_1_keeps_the_tasks_that_it_had():
    old = torch.load(RELEASED / "format-1/sac.ckpt", weights_only=True)
    old["lightmeta"]["data"]["init_args"]["vary"] = GAINS
    check_format(old, "It")
    first, second = (small_data("toys:Cart", vary=GAINS) for _ in range(2))
    first.task_rules = old["lightmeta"]["task_rules"]
    second.task_rules = first.task_rules
    assert (
        second.tasks == small_data("toys:Cart", vary=GAINS, train_tasks=40, val_tasks=10, test_tasks=10).tasks
    )


def test_a_parameter_that_only_the_test_varies_does_not_shift_the_others():
    data = small_data("toys:Cart", vary=GAINS, test_vary={"colour": {"uniform": [50, 60]}})
    assert data.spec.task_fields == (("gain", ()),) and played(data).task.max() <= 3


def test_a_shown_task_holds_numbers_and_words_and_follows_changes():
    vary = GAINS | {"colour": {"choice": ["red", "green"]}, "mass": {"choice": [1]}}
    data = small_data("toys:Cart", vary=vary, show_task=True, task_change_steps=2)
    assert [(each.name, each.size) for each in data.spec.observation_fields] == [
        ("true_task", 3),
        ("observation", 1),
    ]
    trials = played(data)
    assert torch.equal(trials.next_observation[..., 2], trials.task[..., 0])
    assert trials.observation[:, 0, 1].tolist() == [
        task["colour"] == "red" for task in data.tasks["test"][:16]
    ]


def test_showing_the_task_leaves_the_references_as_they_were():
    plain, told = (small_data("GridNavi", show_task=each).reference_scores() for each in (False, True))
    assert plain and all(torch.equal(plain[name].returns, told[name].returns) for name in plain)
