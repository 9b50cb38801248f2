"""The water heater, against its closed forms."""

import gymnasium
import numpy as np
import pytest

from lightmeta import TaskDataModule
from lightmeta.envs.families.heater import HeaterPID

TASK = {"flow": 3.0, "volume": 3.0, "inlet": 10.0, "dead_time": 20.0}


def heater(**task):
    env = gymnasium.make("lightmeta/WaterHeater-v0").unwrapped
    env.set_task(TASK | task)
    return env


@pytest.mark.parametrize(("power", "kilowatts"), [(9, 9), (99, 12), (-1, 0)])
def test_a_step_in_power_gives_a_first_order_answer_after_the_dead_time(power, kilowatts):
    (env := heater()).reset(seed=0)
    start, steady = env.tank[0], 10 + kilowatts / (4.186 * 0.05)
    observations, rewards, *_ = zip(*(env.step(np.float32([power])) for _ in range(100)), strict=True)
    # A minute is the time constant: 3 L at 3 L/min.
    expected = steady + (start - steady) * np.exp(-np.maximum(5 * np.arange(1, 101) - 20, 0) / 60)
    assert rewards == pytest.approx(-np.abs(env.set_point - expected))
    readings, gaps = np.transpose(observations)
    assert np.std(readings - expected) == pytest.approx(0.05, rel=0.2)
    assert readings + gaps == pytest.approx(env.set_point)


def test_a_dead_time_need_not_be_a_whole_number_of_steps():
    def readings(dead_time):
        (env := heater(dead_time=dead_time)).reset(seed=0)
        return np.array([env.step(np.float32([12]))[0][0] for _ in range(10)])

    assert readings(11) == pytest.approx(0.8 * readings(10) + 0.2 * readings(15))


def test_its_pid_settles_where_feed_forward_alone_does_not():
    def final_error(controller, seed, task):
        observation, _ = (env := heater(**task)).reset(seed=seed)
        for _ in range(100):
            observation, *_, info = env.step(controller.act(observation))
        return info["error"]

    tasks = TaskDataModule("WaterHeater").tasks["val"]
    tuned, blind = (
        np.median([final_error(HeaterPID(**gains), *each) for each in enumerate(tasks)])
        for gains in ({}, {"gain": 0})
    )
    assert tuned < 0.05 and blind > 2
