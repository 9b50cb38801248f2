"""--seeds, compare and tune."""

import json
import signal
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml

import lightmeta
import toys
from lightmeta.cli import main
from lightmeta.cli.arguments import read_layers
from lightmeta.data.held_out import HeldOutTrials
from lightmeta.report.statistics import over_seeds_and_tasks
from lightmeta.report.verdict import Verdict
from lightmeta.runs.configs.planning import Plan
from lightmeta.runs.pool import places
from support import RUN, TINY, model_in, refusal, result, same_weights, table

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
# Of a gain: between seeds, between tasks, and between their pairs.
SPREADS = [(0.3, 1, 0.1), (1, 0.3, 0.1), (1, 1, 0.1), (0, 0, 1)]


@pytest.fixture(autouse=True)
def tiny():
    Path("tiny.yaml").write_text(TINY)


def test_seeds_side_by_side_are_the_runs_that_each_makes_alone(capsys):
    main(["fit", "--config=tiny.yaml", "--seeds=2", "--seed_everything=3"])
    assert [(row["name"], row["finished"]) for row in table(Path("runs/tiny/report.csv"))] == [("tiny", "2")]
    assert "[2 of 2]" in capsys.readouterr().out
    main(["fit", "--config=tiny.yaml", "--seeds=1", "--seed_everything=3"])
    assert "finished: 224 env steps" in capsys.readouterr().out
    main(["fit", "--config=tiny.yaml", "--seed_everything=4", "--trainer.default_root_dir=alone"])
    assert same_weights(model_in("alone"), model_in("runs/tiny/seed-4"))
    assert not same_weights(model_in("alone"), model_in("runs/tiny/seed-3"))
    main(["fit", "--config=tiny.yaml", "--seed_everything=3", "--total_steps=300"])
    assert "Continuing PEARL in runs/tiny/seed-3" in capsys.readouterr().out.replace("\\", "/")


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ([], 0, [None] * 8),
        (["--trainer.devices=2", "--cpu_threads=2"], 0, [None] * 2),
        (["--data.num_envs=1"], 0, [None]),
        (["--trainer.devices=2"], 5, ["0,1", "2,3"]),
        (["--cpu_threads=1"], 1, ["0"] * 4),
        (["--cpu_threads=1", "--data.overlap=false"], 2, ["0", "1"] * 4),
        (["--jobs=3"], 2, ["0", "1", "0"]),
        (["--trainer.accelerator=cpu", "--jobs=1"], 2, [None]),
    ],
)
def test_runs_share_the_cores_or_the_gpus(flags, gpus, expected, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert places(Plan(read_layers(["--config=tiny.yaml", *flags]))) == expected


def test_the_interval_counts_seeds_and_sampled_tasks():
    seeds, tasks = np.array([[-1.0], [0], [1]]), np.resize([-1.0, 1], 10)
    margins = [4.3027 / 3**0.5, 2.2622 / 3]
    found = [
        over_seeds_and_tasks(each + 5, sampled=True).high - 5
        for each in (seeds + 0 * tasks, 0 * seeds + tasks)
    ]
    assert found == pytest.approx(margins, rel=1e-4)
    assert over_seeds_and_tasks(seeds + tasks, sampled=True).high == pytest.approx(
        np.hypot(*margins), rel=1e-4
    )
    assert over_seeds_and_tasks(seeds + tasks, sampled=False).high == pytest.approx(margins[0], rel=1e-4)
    assert over_seeds_and_tasks(0 * seeds + tasks[:2], sampled=True).high == pytest.approx(12.7062, rel=1e-4)


@pytest.mark.parametrize("sampled", [True, False])
@pytest.mark.parametrize("seeds", [2, 3, 5, 9])
def test_without_a_true_gain_a_verdict_is_given_in_at_most_6_percent(seeds, sampled):
    rng, repeats = np.random.default_rng(seeds), 10_000
    for tasks, (of_seeds, of_tasks, of_both) in product([2, 3, 5, 10, 100], SPREADS):
        # Listed tasks differ in their gains too, but are all that matter, so those sum to 0.
        by_task = of_tasks * rng.normal(size=(1, tasks, repeats))
        gains = by_task - by_task.mean(1) * (not sampled) + of_seeds * rng.normal(size=(seeds, 1, repeats))
        gains = gains + of_both * rng.standard_normal((seeds, tasks, repeats), np.float32)
        found = over_seeds_and_tasks(gains, sampled=sampled)
        assert np.mean((found.low > 0) | (found.high < 0)) <= 0.06, (tasks, of_seeds, of_tasks, of_both)


@pytest.mark.parametrize(
    ("env", "settings", "sampled"),
    [
        ("PointRobot", {"test_tasks": 5}, True),
        ("PointRobot", {"test_tasks": [{"goal": [0, 1]}] * 20}, False),
        ("GridNavi", {}, False),
        ("GridNavi", {"test_tasks": 3}, True),
        ("toys:Cart", {"vary": {"gain": {"choice": [1, 2]}}}, True),
    ],
)
def test_test_tasks_are_sampled_unless_they_are_listed_or_all(env, settings, sampled):
    assert lightmeta.TaskDataModule(env, **settings).samples_test_tasks == sampled


def test_the_gain_is_paired_by_task():
    rng = np.random.default_rng(0)
    hard, luck = 100 * rng.normal(size=50), rng.normal(size=(3, 50))
    paid, unclear, harmful = (
        Verdict.of(hard + luck + gain, hard + 0 * luck, luck, sampled=True) for gain in (2, 0, -2)
    )
    assert paid.adaptive.low < paid.memoryless.value and 1.5 < paid.gain.low < 2 < paid.gain.high < 2.5
    openings = [each.sentence().partition(":")[0] for each in (paid, unclear, harmful)]
    assert openings == ["Adapting paid", "Adapting did not clearly pay", "Adapting did harm"]
    for few, lone in [(luck[:1], "One seed"), (luck[:, :1], "One sampled task")]:
        assert Verdict.of(few + 9, few, few, sampled=True).sentence().startswith(f"{lone} gives no verdict")


def test_compare_trains_one_learner_in_three_ways(capsys):
    flags = ["--data.env=toys:Cart", "--data.vary={gain: {uniform: [1, 3]}}", "--data.test_tasks=12"]
    main(["compare", "--config=tiny.yaml", *flags, "--seeds=2", "--out=out"])
    found, folders = json.loads(Path("out/comparison.json").read_text()), sorted(Path("out").glob("*/seed-0"))
    assert [*found] == ["adaptive", "memoryless", "told", "gain"]
    assert all(each["low"] < each["mean"] < each["high"] for each in found.values())
    for folder in folders:
        assert found[folder.parent.name]["mean"] == pytest.approx(
            np.mean([sum(result(each)["returns_by_episode"]) for each in folder.parent.glob("seed-*")])
        )
    assert found["gain"]["mean"] == pytest.approx(found["adaptive"]["mean"] - found["memoryless"]["mean"])
    kinds = [(type(model.encoder).__name__, model.spec.observation_size) for model in map(model_in, folders)]
    assert kinds == [("ProductEncoder", 1), ("NoContext", 1), ("ProductEncoder", 2)]
    assert len({tuple(row["task"] for row in table(folder / "tasks.csv")) for folder in folders}) == 1
    sentence = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Adapting"))
    page = Path("out/report.html").read_text(encoding="utf-8").partition("<body>")[2]
    assert page.index(sentence) < page.index("Return against the task") < page.index("Reward within a trial")


@pytest.mark.parametrize("config", ["default", "rl2", "recurrent-sac", "varibad", "pearl", "metacure"])
@pytest.mark.slow
def test_each_shipped_learner_with_a_memory_has_a_control_without(config):
    flags = ["--data.env=PointRobot", "--data.test_tasks=10", "--data.test_trials=10", "--total_steps=3000"]
    main(["compare", f"--config={config}.yaml", *flags, "--seeds=1", "--out=out"])
    for name in ("adaptive", "memoryless"):
        agent, actions = lightmeta.load(f"out/{name}/seed-0/checkpoints/last.ckpt", seed=0, num_envs=2), []
        for _ in range(3):
            actions.append(agent.act(np.zeros((2, 2))))
            agent.observe([0, -1], np.zeros((2, 2)), [False] * 2, [False] * 2)
        assert np.array_equal(*agent.task_estimate["goal"]["mean"]) == (name == "memoryless")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare --data.env=toys:Cart", "Set data.vary"),
        ("compare --model=SAC", "SAC cannot"),
        ("compare --seeds=0", "seeds must"),
        ("compare --out=tiny.yaml", "is a file"),
        ("fit --seeds=2 --data.env=Nowhere-v0", "Nowhere"),
        ("tune --trials=0", "trials must"),
        ("tune --space={model.dicount:{uniform:[0,1]}}", "Did you mean discount"),
        ("tune --space={model.discount:[0,1]}", "model.discount must be"),
        ("tune --space={data.episode_steps:{integer:[2,5]}}", "could not be compared"),
        ("tune --space=none.yaml", "none.yaml"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(arguments, cause, capsys):
    command, *flags = (each.replace(":{", ": {").replace(":[", ": [") for each in arguments.split())
    assert cause in refusal(capsys, command, "--config=tiny.yaml", *flags) and not Path("runs").exists()


def test_compare_never_mixes_plans_and_tests_its_runs_again(capsys, monkeypatch):
    command = ["compare", "--config=default.yaml", "--data.env=toys:TwoSides", "--out=out"]
    command += ["--data.test_trials=2", "--data.test_tasks=2", "--data.val_tasks=2"]
    main([*command, "--seeds=1", "--total_steps=40"])
    assert "set planned_steps to 40" in refusal(capsys, *command, "--seeds=2", "--total_steps=80")
    monkeypatch.setattr(toys.TwoSides, "apply", lambda *_: (1000.0, False, {}))
    main([*command, "--seeds=1", "--total_steps=40"])
    edited = json.loads(Path("out/comparison.json").read_text())["adaptive"]["mean"]
    # Only a forked run sees the edit that this test can make.
    assert edited == 2000 * toys.TwoSides.episode_steps or sys.platform != "linux"
    assert "More seeds" not in capsys.readouterr().out


SPACE = "{model.learning_rate: {log_uniform: [1e-5, 1e-2]}, model.hidden_sizes: {choice: [[4], [8, 8]]}}"
TUNE = ["tune", "--config=tiny.yaml", "--out=search", f"--space={SPACE}"]


def test_tune_scores_on_validation_tasks_and_writes_the_best(capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(HeldOutTrials, "test_dataloader")
        main([*TUNE, "--trials=2"])
        main([*TUNE, "--trials=3"])
    rows = table(Path("search/trials.csv"))
    assert [row["state"] for row in rows] == ["complete"] * 3 and not [*Path("search").rglob("result.json")]
    assert len({row["model.learning_rate"] for row in rows}) == 3 and not rows[0]["model.learning_rate"]
    best = max(rows, key=lambda row: float(row["score"]))
    curve = [float(row["val/return"]) for row in table(Path(f"search/trial-{best['trial']}/metrics.csv"))]
    assert float(best["score"]) == pytest.approx(np.mean(curve[-3:]))
    main(["fit", "--config=search/best.yaml"])
    assert same_weights(model_in("runs/best/seed-0"), model_in(f"search/trial-{best['trial']}"))
    assert "total_steps is 200 there" in refusal(capsys, *TUNE, "--total_steps=300")


def test_a_search_scales_the_configs_value_and_outlasts_a_torn_log_and_another_run():
    flags = ["--config=sac.yaml", "--data.env=toys:Peak", "--data.val_trials=1", "--model.hidden_sizes=[4]"]
    command = [
        "tune",
        *flags,
        "--total_steps=20",
        "--space={model.learning_rate: {uniform: [2, 3], scale: true}}",
    ]
    main([*command, "--trials=1"])
    main(["fit", *flags, "--total_steps=10", "--data.test_trials=1"])
    with Path("runs/sac-tune/study.log").open("a") as log:
        log.write('{"op_code": 4, "wor')
    main([*command, "--trials=2"])
    assert 2e-3 <= model_in("runs/sac-tune/trial-1").learning_rate <= 3e-3


@pytest.mark.slow
def test_tune_drops_trials_that_lag_and_survives_bad_values():
    space = "--space={model.learning_rate: {choice: [1e-9, 1e-2, 5e-3, -1]}}"
    main([*TUNE, space, "--trials=14", "--total_steps=4000", "--jobs=1", "--data.env=toys:Peak"])
    rows = table(Path("search/trials.csv"))
    assert {row["state"] for row in rows} == {"complete", "pruned", "fail"}
    assert yaml.safe_load(Path("search/best.yaml").read_text())["model"]["init_args"]["learning_rate"] > 1e-5


def stopped_early(arguments, first_file, number):
    with subprocess.Popen([sys.executable, "-m", "lightmeta", *arguments]) as process:
        while not Path(first_file).exists() and process.poll() is None:
            time.sleep(0.05)
        runs = psutil.Process(process.pid).children()
        process.send_signal(number)
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in runs):
        time.sleep(0.1)
    return process.returncode


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interrupted_compare_continues_to_the_same_result(name):
    number, command = (
        signal.Signals[name],
        ["compare", "--config=tiny.yaml", "--seeds=1", "--total_steps=4000"],
    )
    status = stopped_early([*command, "--out=a"], "a/adaptive/seed-0/metrics.csv", number)
    assert status == (-number if name == "SIGKILL" else 128 + number) and not [
        *Path("a").rglob("result.json")
    ]
    assert Path("a/adaptive/seed-0/checkpoints/last.ckpt").exists()
    for folder in "ab":
        main([*command, f"--out={folder}"])
    assert Path("a/comparison.json").read_text() == Path("b/comparison.json").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_killed_search_continues_the_trials_that_it_had_begun():
    command = [*TUNE, "--trials=3", "--total_steps=4000", "--jobs=2"]
    stopped_early(command, "search/trial-1/metrics.csv", signal.SIGKILL)
    begun = Path("search/trial-1/config.yaml").read_text()
    main(command)
    assert [row["state"] for row in table(Path("search/trials.csv"))] == ["complete"] * 3
    assert (
        Path("search/trial-1/config.yaml").read_text() == begun
        and len([*Path("search").glob("trial-*")]) == 3
    )


@pytest.mark.slow
def test_each_seed_can_have_two_devices():
    flags = ["--seeds=2", "--trainer.devices=2", "--trainer.accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "lightmeta", "fit", "--config=tiny.yaml", *flags], check=True)
    assert result(RUN)["env_steps"] == result(RUN.with_name("seed-1"))["env_steps"] == 224
