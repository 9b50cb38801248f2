from pathlib import Path

import pytest

from lightmeta.cli import main
from support import refusal


def test_a_sound_env_is_described(capsys):
    Path("mine.yaml").write_text(
        "data: {env: 'toys:Counter', train_tasks: [{length: 2}], test_tasks: [{length: 4}]}"
    )
    main(["check-env", "--config=pearl.yaml", "--config=mine.yaml"])
    output = capsys.readouterr().out
    for part in ["Box(0.0, 100.0, (2,)", "Box(-1.0, 1.0, (1,)", "steps a second", "No problems"]:
        assert part in output
    assert "return 6.5 per episode (from 3 to 10), in episodes of 2 to 4 steps" in output


def test_masks_and_the_cap_are_described(capsys):
    main(["check-env", "--data.env=strangers:Doors", "--data.episode_steps=3"])
    output = capsys.readouterr().out
    for part in ["Discrete(3), with a mask", "cut after 3 steps", "in 100% of those episodes", "No problems"]:
        assert part in output


@pytest.mark.parametrize(
    "env", ["GridNavi", "SparsePointRobot", "EscapeRoom", "CartPole-v1", "HopperRandParams"]
)
def test_no_false_alarm(env, capsys):
    main(["check-env", f"--data.env={env}"])
    assert "No problems" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("env: Pendulum-v1, vary: {gravity: {choice: [1]}}", "mine.yaml: gravity is not a parameter"),
        ("env: 'strangers:Console'", "data.hide: [note]"),
        ("env: 'toys:Faulty', env_kwargs: {fault: alike}", "All tasks behave alike"),
        (
            "env: 'toys:Faulty', env_kwargs: {fault: nan, limit: 0.5}",
            "NaN or infinite reward in the task {'size'",
        ),
        (
            "env: 'toys:Faulty', env_kwargs: {fault: noise}",
            "same task, seed and actions gave different steps",
        ),
        (
            "env: 'toys:Faulty', env_kwargs: {fault: own tasks}",
            "sample_task gives other tasks for the same rng",
        ),
        ("env: 'toys:Gossip'", "depend on the tasks of the other envs"),
        ("env: 'toys:Spring', vary: {mass: {choice: [2]}}", "Every task is {'mass': 2}"),
        (
            "env: 'toys:Spring', vary: {mass: {uniform: [1, 2]}, unused: {uniform: [1, 2]}}",
            "unused has no effect",
        ),
    ],
)
def test_a_fault_is_caught(data, message, capsys):
    Path("mine.yaml").write_text(f"data: {{{data}}}")
    assert message in refusal(capsys, "check-env", "--config=mine.yaml")
