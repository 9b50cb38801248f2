"""What a test says of each step."""

from pathlib import Path

import numpy as np
import pytest

from lightmeta.cli import main
from lightmeta.report.traces import Traces
from support import RUN, TINY, result, table

NAN = np.nan


def two_trials():
    """One of two episodes whose task changes at step 2, and one of three steps."""
    columns = {"valid": np.array([[1, 1, 1, 1], [1, 1, 1, 0]], bool), "task_id": np.zeros((2, 4), int)}
    columns |= {
        "episode": np.array([[0, 0, 1, 1], [0, 1, 1, 1]]),
        "reward": np.array([[1.0, 2, 3, 4], [3, 2, 1, 9]]),
    }
    return Traces(
        **columns,
        changed=np.array([[0, 0, 1, 0], [0, 0, 0, 0]], bool),
        info={"crash": np.array([[0, 1, 0, 0], [1, NAN, 1, 9]]), "never": np.full((2, 4), NAN)},
        task={"g": np.array([[2.0, 2, 6, 6], [10, 10, 10, 0]])},
        mean={"g": np.array([[5.0, 3, 3, 6], [7, 8, 8, 0]])},
        std={"g": np.ones((2, 4))},
        signals={},
    )


def test_summaries_count_only_valid_steps():
    traces = two_trials()
    crash = {"mean": 0.5, "min": 0, "max": 1, "sum_per_episode": 0.75, "at_episode_end": 0.75}
    assert traces.info_summary() == {"crash": crash}
    assert traces.estimate_summary()["g"] == {
        "first_episode": pytest.approx({"error": 5**0.5, "std": 1, "r2": 1 - 5 / 16, "within_two_std": 0.5}),
        "trial": pytest.approx({"error": 2**0.5, "std": 1, "r2": 0.5, "within_two_std": 1}),
    }
    columns = traces.step_columns()
    assert (columns["reward"].tolist(), columns["error.g"][[0, 3]].tolist()) == ([2, 2, 2, 2], [3, 0])
    np.testing.assert_equal(traces.since_change(traces.reward, 3, 3), [[NAN, 1, 2, 3, 4, NAN]])


def test_a_test_writes_each_step_in_the_envs_units(capsys):
    Path("tiny.yaml").write_text(TINY)
    vary = "--data.vary={gain: {uniform: [1, 3]}, colour: {choice: ['=red', green]}}"
    main(["fit", "--config=tiny.yaml", "--data.env=toys:Cart", vary, "--data.test_tasks=6"])
    assert "must be given rewards" in capsys.readouterr().out and not (RUN / "traces.csv").exists()
    main(["test", f"--ckpt_path={RUN}/checkpoints/last.ckpt", "--out=out", "--data.task_change_steps=3"])
    assert "motor.hot" in capsys.readouterr().out

    rows, tasks, found = table(Path("out/traces.csv")), table(Path("out/tasks.csv")), result(Path("out"))
    columns = {name: np.float64([row[name] for row in rows]).reshape(6, 2, 4) for name in rows[0]}
    moved = columns["observation[0]"] + columns["task.gain"] * columns["action[0]"]
    np.testing.assert_allclose(columns["info.place"], moved, atol=1e-5)
    np.testing.assert_allclose(
        columns["reward"].sum((1, 2)), [float(row["return"]) for row in tasks], rtol=1e-5
    )
    np.testing.assert_allclose(
        columns["task.gain"][:, 0, 0], [float(row["gain"]) for row in tasks], rtol=1e-6
    )
    assert {row["colour"] for row in tasks} == {"'=red", "green"} and (columns["std.gain"] > 0).all()
    assert found["info"].keys() == {"place", "motor.hot", "late"}
    assert (found["info"]["motor.hot"]["sum_per_episode"], found["info"]["late"]["at_episode_end"]) == (1, 7)
    assert found["training_range"]["gain"] == pytest.approx([1, 3], abs=0.02)
    steps = [float(row["reward"]) for row in table(Path("out/steps.csv"))]
    assert sum(steps) == pytest.approx(sum(found["returns_by_episode"]), rel=1e-5)
    assert {"recovery", "task_estimate", "estimate_error"} <= {
        each.stem for each in Path("out/pictures").iterdir()
    }
    main(["test", f"--ckpt_path={RUN}/checkpoints/last.ckpt", "--out=out"])
    assert not Path("out/pictures/recovery.png").exists()
