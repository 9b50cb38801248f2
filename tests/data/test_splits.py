"""Held-out tasks for a list of training tasks."""

import numpy as np
import pytest

from lightmeta import TaskDataModule
from lightmeta.data.splits import lines, point_on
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
    assert lines([{"gear": 1, "floor": "ice"}, {"gear": 5, "floor": "tar"}], {"gear": 2}) == []
    assert lines([{"on": True}, {"on": False}], {"on": 1.0}) == []
    tasks = [{"gear": 1, "at": [0, 0.0]}, {"gear": 1, "at": [2, 4]}, {"gear": 5, "at": [9, 9]}]
    rng = np.random.default_rng(0)
    first, _, alone = (point_on(line, rng) for line in lines(tasks, {}))
    assert first["gear"] == 1 and 0 < first["at"][0] < 2 and first["at"][1] == 2 * first["at"][0]
    assert alone == {"gear": 5, "at": pytest.approx([9, 9])}


def test_a_stored_run_keeps_its_tasks():
    data = pendulums(4, 10)
    checkpoint, entry = {}, {"format": 2, "ranks": [], "data": data.recipe()}
    migrate(checkpoint, entry)
    data.load_state_dict(checkpoint["TaskDataModule"])
    assert data.tasks["test"] == [{"g": 4}, {"g": 10}]
