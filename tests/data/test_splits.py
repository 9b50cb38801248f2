"""Held-out tasks for a list of training tasks."""

import numpy as np
import pytest

from lightmeta import TaskDataModule
from lightmeta.data.listed import Between
from lightmeta.storage.migrations import migrate


def pendulums(*values, **settings):
    return TaskDataModule("Pendulum-v1", train_tasks=[{"g": g} for g in values], **settings)


@pytest.mark.parametrize("values", [(3.7, 9.8), (4, 10), (4, 4, 10.0)])
def test_held_out_tasks_lie_between_the_listed_ones(values):
    data = pendulums(*values)
    val, test = ([task["g"] for task in data.tasks[split]] for split in ("val", "test"))
    assert (len(val), len(test), len({*val, *test})) == (20, 100, 120) and data.samples_test_tasks
    assert values[0] < min(test) < values[0] + 1 and values[-1] - 1 < max(test) < values[-1]
    rng = np.random.default_rng(0)
    assert {data.sample_task(rng)["g"] for _ in range(50)} == set(values)


def test_a_list_of_its_own_and_a_single_task_stay():
    assert pendulums(4, 10, test_tasks=[{"g": 4}]).tasks["test"] == [{"g": 4}]
    assert pendulums(4).tasks["test"] == [{"g": 4}]


def test_words_and_whole_numbers_are_choices():
    assert not Between([{"gear": 1, "floor": "ice"}, {"gear": 5, "floor": "tar"}], {"gear": 2})
    assert not Between([{"on": True}, {"on": False}], {"on": 1.0})
    tasks = [{"gear": 1, "at": [0, 0.0]}, {"gear": 1, "at": [2, 4]}, {"gear": 5, "at": [9, 9]}]
    rng = np.random.default_rng(0)
    drawn = [Between(tasks, {}).sample(rng) for _ in range(50)]
    assert {task["gear"] for task in drawn} == {1, 5} and not any(task in tasks for task in drawn)
    assert all(task["at"][1] == 2 * task["at"][0] < 4 for task in drawn if task["gear"] == 1)


def test_a_key_that_is_left_out_nested_or_constant():
    rng = np.random.default_rng(0)
    task = Between([{"g": 4.0}, {}], {"g": 10.0}).sample(rng)
    assert 4 < task["g"] < 10
    nested = Between([{"motor": {"gain": gain, "lag": 0.1, "kind": "dc"}} for gain in (1.0, 2.0)], {})
    for motor in (nested.sample(rng)["motor"] for _ in range(50)):
        assert 1 < motor["gain"] < 2 and (motor["lag"], motor["kind"]) == (0.1, "dc")


def test_a_list_with_nothing_between_is_known_to_be_tested_on():
    listed = {"env": "Pendulum-v1", "train_tasks": [{"max_speed": 6}, {"max_speed": 8}]}
    assert TaskDataModule(**listed).tests_on_training_list
    assert not TaskDataModule(**listed, test_tasks=[{"max_speed": 7}]).tests_on_training_list
    assert not pendulums(4, 10).tests_on_training_list


def test_calibration_stays_in_the_training_range_and_on_what_the_env_takes():
    def drawn(data):
        rng = np.random.default_rng(0)
        return [data.sample_in_training_range(rng) for _ in range(50)]

    assert {task["g"] for task in drawn(pendulums(4, 10, val_tasks=[{"g": 5}]))} == {4, 5, 10}
    robots = TaskDataModule("PointRobot", train_tasks=[{"goal": [0.1, 0.0]}, {"goal": [0.3, 0.0]}])
    assert all(0.1 < task["goal"][0] < 0.3 and task["goal"][1] == 0 for task in drawn(robots))


def test_a_stored_run_keeps_its_tasks():
    data = pendulums(4, 10)
    migrate({}, entry := {"format": 2, "data": data.recipe()})
    data.task_rules = entry["task_rules"]
    assert data.tasks["test"] == [{"g": 4}, {"g": 10}] and data.tests_on_training_list
