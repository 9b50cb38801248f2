"""``lightmeta test`` on other tasks, with its pictures and videos."""

import io
import json
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from lightmeta.cli import main
from lightmeta.report.figures.generalisation import return_by_task
from support import RUN, TINY, refusal, result, table

TEST = ["test", f"--ckpt_path={RUN}/checkpoints/last.ckpt"]


def train(data):
    Path("tiny.yaml").write_text(TINY)
    Path("data.yaml").write_text(f"data: {{episode_steps: 5, {data}}}")
    main(["fit", "--config=tiny.yaml", "--config=data.yaml", "--total_steps=1"])


def tested(*arguments):
    main([*TEST, *arguments, "--out=far"])
    return [json.loads(row["task"]) for row in table(Path("far/tasks.csv"))]


tested.__test__ = False


def test_other_tasks_replace_the_stored_ones(capsys):
    train(
        "env: 'toys:Spring', vary: {'lengths[1]': {uniform: [1, 2]}}, "
        "test_vary: {settings.drag: {choice: [3]}}"
    )
    before = result()
    assert {task["settings.drag"] for task in tested()} == {3}
    assert result(Path("far")).keys() - before.keys() == {"settings", "checkpoint"}
    assert result(Path("far"))["returns_by_episode"] == before["returns_by_episode"]
    assert (RUN / "pictures/return_by_task.png").exists() and Path("far/pictures/return_by_task.png").exists()
    assert all(
        task["lengths[1]"] > 1e2 for task in tested("--data.test_vary={'lengths[1]': {uniform: [1e2, 2e2]}}")
    )
    assert tested("--data.test_tasks=[{mass: 4}, {mass: 8}]") == [{"mass": 4}, {"mass": 8}]
    assert "a run's own folder" in refusal(capsys, *TEST, f"--out={RUN}") and result() == before


def test_the_picture_plots_each_task_over_the_training_range():
    tasks = [{"g": 1, "same": 0, "$k\\x$": "$a\\x$"}, {"g": 5, "same": 0, "$k\\x$": "b"}]
    figure = return_by_task(tasks, np.array([[10, 11], [20, 21]]), [{"g": 2}, {"g": 4}])
    figure.savefig(io.BytesIO())
    numbers, words = figure.axes
    assert [each.get_offsets().tolist() for each in numbers.collections] == [
        [[1, 10], [5, 20]],
        [[1, 11], [5, 21]],
    ]
    assert (numbers.patches[0].get_x(), numbers.patches[0].get_width()) == (2, 2)
    assert [label.get_text() for label in words.get_xticklabels()] == ["$a\\x$", "b"]
    assert return_by_task([{}], np.zeros((1, 1)), []) is None


def test_a_video_holds_the_whole_trial(capsys, monkeypatch):
    train("env: SemiCircle, test_tasks: [{goal: [0, 1]}]")
    main([*TEST, "--video"])
    with Image.open("trial.gif") as gif:
        pixels, seconds = np.array(gif.convert("RGB")), 0
        for frame in range(gif.n_frames):
            gif.seek(frame)
            seconds += gif.info["duration"] / 1000
    assert seconds == pytest.approx(2 * 6 / 10)
    for colour, centre in [((0, 0, 255), (192, 192)), ((255, 0, 0), (64, 192))]:
        assert np.argwhere((pixels == colour).all(-1)).mean(0) == pytest.approx(centre, abs=1)
    main([*TEST, "--video", "my films/é.mp4", "--data.episodes_per_trial=3"])
    assert imageio_ffmpeg.count_frames_and_secs("my films/é.mp4")[0] == 3 * 6
    assert ".gif or .mp4" in refusal(capsys, *TEST, "--video=trial.avi")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert "video extra" in refusal(capsys, *TEST, "--video=trial.mp4")


def test_a_video_of_a_varied_gymnasium_env(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train("env: Pendulum-v1, vary: {g: {uniform: [2, 20]}}")
    main([*TEST, "--video=trial.gif"])
    with Image.open("trial.gif") as gif:
        assert (gif.size, gif.n_frames) == ((500, 500), 12)


def test_an_env_that_does_not_render_says_so(capsys):
    train("env: 'toys:TwoSides'")
    assert "does not render" in refusal(capsys, *TEST, "--video") and not Path("trial.gif").exists()
