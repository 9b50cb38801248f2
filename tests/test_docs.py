"""The docs' examples run."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import lightmeta
from documented import DOCS, blocks
from lightmeta.cli import benchmark, compare, export, main, report, tune
from lightmeta.data.held_out import HeldOutTrials
from support import TINY, model_in, python, result, table

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
COMMANDS = {
    line.partition(" #")[0].strip()
    for page in PAGES
    for block in blocks(page, "console")
    for line in block.splitlines()
    if line.startswith(
        (
            "lightmeta fit --config",
            "lightmeta report",
            "lightmeta export",
            "lightmeta compare",
            "lightmeta tune",
            "lightmeta benchmark",
        )
    )
}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")


@pytest.fixture(autouse=True)
def readers_files(monkeypatch):
    """What the pages ask a reader to save."""
    Path("mine.py").write_text("\n".join(blocks("extending.md")[:2]))
    Path("motor.py").write_text(blocks("own-env.md")[0])
    Path("gravity.yaml").write_text(blocks("own-env.md", "yaml")[0])
    Path("mine.yaml").write_text(blocks("task-families.md", "yaml")[0])
    Path("drone.py").write_text(blocks("tutorial.md")[0])
    Path("drone.yaml").write_text(blocks("tutorial.md", "yaml")[0])
    Path("plant.py").write_text(blocks("controller.md")[0])
    for name, block in zip(["heater.yaml", "logs.yaml"], blocks("controller.md", "yaml"), strict=True):
        Path(name).write_text(block)
    Path("machines").mkdir()
    Path("machines/vary.yaml").write_text("data: {vary: {flow: {uniform: [3, 4]}}}")
    Path("DIR").mkdir()
    Path("DIR/best.yaml").write_text(TINY)
    monkeypatch.setenv(
        "PATH",
        os.pathsep.join([str(Path("bin").resolve()), str(Path(sys.executable).parent), os.environ["PATH"]]),
    )
    yield
    # Other tests have their own files of these names.
    for name in ("plant", "drone"):
        sys.modules.pop(name, None)


def parses(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["fit", *arguments, "--print_config"])
    assert stop.value.code == 0, capsys.readouterr().err


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_each_command_parses(command, capsys):
    _, name, *arguments = shlex.split(command)
    if name == "fit":
        parses(capsys, *arguments)
    elif name == "benchmark":
        options, rest = benchmark.make_parser().parse_known_args(arguments)
        for config in options.methods[0].split(",")[:2]:
            parses(capsys, f"--config={config}", *rest)
    elif name in ("compare", "tune"):
        parses(capsys, *{"compare": compare, "tune": tune}[name].make_parser().parse_known_args(arguments)[1])
    else:
        assert {"report": report, "export": export}[name].make_parser().parse_args(arguments).out


# Other tests run these pages in full.
WHOLE = ("tutorial.md", "controller.md", "limits.md", "export.md")
COLLECT = "collect --config collect.yaml --out logs --data.env="
# What a page takes for granted, before the first of its commands that has the word.
EARLIER = {
    ("tuning.md", "fit"): ["fit --config default.yaml --config mine.yaml"],
    ("planners.md", "test"): ["fit --config tdm-wall.yaml"],
    ("usage.md", "test"): ["fit --config pearl.yaml"],
    ("usage.md", "on Mars=far"): [
        "test --ckpt_path theirs.ckpt --out far",
        "fit --config ppo.yaml --trainer.logger=CSVLogger --trainer.logger.save_dir=.",
    ],
    ("logs.md", "fit"): [f"{COLLECT}GridNavi"],
    ("logs.md", "--data.demonstrations=logs"): [f"{COLLECT}SparsePointRobot"],
}
FEW = ["--data.test_trials=2", "--data.val_trials=2", "--trainer.limit_val_batches=1"]
SHORT = ["--total_steps=200", *FEW, "--trainer.limit_test_batches=1"]
SHORTENED = {
    "fit": SHORT,
    "compare": [*SHORT, "--seeds=2"],
    "benchmark": [*SHORT, "--seeds=1"],
    "tune": [*SHORT, "--trials=2"],
    "test": ["--data.test_trials=2", "--trust_map=false"],
    "collect": ["--steps_per_task=200", "--data.train_tasks=3"],
}
PLANT = """
from drone import Drone

class Plant(Drone):
    def __init__(self, mass=1.0):
        super().__init__(payload=mass - 1)

class PID:
    def act(self, observation):
        return [12 - 4 * observation[0]]
"""


def commands_of(page):
    lines = (line for block in blocks(page, "console") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lightmeta ")]


def run_briefly(arguments):
    if arguments[0] == "collect":
        shutil.rmtree("logs", ignore_errors=True)
    try:
        main([*arguments, *SHORTENED.get(arguments[0], []) * ("--model.help" not in arguments)])
    except SystemExit as stop:
        assert stop.code == 0, arguments
    if (last := Path("runs/pearl/seed-0/checkpoints/last.ckpt")).exists():
        shutil.copy(last, "theirs.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [each for each in PAGES if commands_of(each) and each.name not in WHOLE],
    ids=lambda page: page.stem,
)
def test_each_command_runs(page, capsys):
    shutil.rmtree("DIR")
    Path("plant.py").write_text(PLANT)
    for name, block in zip(["carts.py", "darts.py"], blocks("batched-simulators.md"), strict=True):
        Path(name).write_text(block)
    if page.name == "benchmarking.md":
        Path("mine.yaml").write_text(TINY)
    earlier = {word: lines for (name, word), lines in EARLIER.items() if name == page.name}
    needs = {"metaworld": "metaworld", "robotics": "gymnasium_robotics", "popgym": "popgym"}
    for arguments in commands_of(page):
        for line in (line for word in arguments for line in earlier.pop(word, [])):
            run_briefly(line.split())
        if not all(find_spec(module) for word, module in needs.items() if word in str(arguments).lower()):
            continue
        capsys.readouterr()
        if "--trainer.devices=2" in arguments:
            python("-m", "lightmeta", *arguments, *SHORT, "--trainer.default_root_dir=two")
        else:
            run_briefly(arguments)
            assert capsys.readouterr().out, arguments


def test_each_config_parses(capsys):
    for block in (block for page in PAGES for block in blocks(page, "yaml")):
        Path("block.yaml").write_text(block, encoding="utf-8")
        parses(capsys, "--config=pearl.yaml", "--config=block.yaml")


def test_no_python_example_is_left_out():
    tested = {
        "extending.md": 5,
        "usage.md": 2,
        "python.md": 1,
        "benchmarking.md": 1,
        "tutorial.md": 2,
        "controller.md": 1,
        "own-env.md": 1,
        "batched-simulators.md": 2,
        "logs.md": 1,
        "export.md": 1,
        "limits.md": 1,
        "recipes.md": 1,
        "dreamer.md": 1,
        "planners.md": 1,
        "skew-fit.md": 1,
    }
    assert {page.name: len(blocks(page)) for page in PAGES if blocks(page)} == tested


def test_training_and_loading():
    names = {}
    for block in blocks("usage.md"):
        exec(block, names)
    assert names["model"].updates > 0 and names["agent"].belief["variance"].max() < 1


@pytest.mark.parametrize(("config", "hide_reward"), [("default.yaml", True), ("pearl.yaml", False)])
def test_the_onnx_loop_feeds_the_inputs_that_a_model_has(config, hide_reward):
    flags = [f"--config={config}", "--config=drone.yaml", f"--data.hide_reward={hide_reward}", *SHORT]
    main(["fit", *flags, "--trainer.default_root_dir=run"])
    lightmeta.export("run/checkpoints/last.ckpt", "drone.onnx")
    exec(blocks("export.md")[0], names := {})
    assert ("reward" in names["shapes"]) != hide_reward
    assert names["env"].action_space.contains(names["action"][0]) and names["memory"].any()


@pytest.mark.parametrize("page", ["python.md", pytest.param("benchmarking.md", marks=pytest.mark.slow)])
def test_runs_from_python(page):
    exec(blocks(page)[0].replace("20_000", "200"), names := {})
    assert names["heavy"].result["test_trials"] if "heavy" in names else len(names["study"].result) == 2


def test_the_families_of_ones_own_are_sound(capsys):
    Path("hopper.yaml").write_text(blocks("own-env.md", "yaml")[1])
    for argument in ("--config=gravity.yaml", "--config=hopper.yaml", "--data.env=motor:Motor"):
        main(["check-env", argument])
        assert "No problems" in capsys.readouterr().out


def test_writing_ones_own_logs():
    exec(blocks("logs.md")[0], names := {})
    step = ([0.0, 1.0], [0.5], 2.0, [3.0, 4.0])
    names["save_task"]("logs/a", [[(*step, False), (*step, True)], [(*step, False)] * 3])
    trial = lightmeta.OfflineDataModule("logs", episodes_per_trial=2).sample_trials(
        1, np.random.default_rng(0)
    )[0]
    assert (trial["terminated"].tolist(), trial["truncated"].tolist()) == (
        [0, 1, 0, 0, 0, 0],
        [0, 0, 0, 0, 1, 0],
    )
    assert (
        tuple(trial[0][name].tolist() for name in ("observation", "action", "reward", "next_observation"))
        == step
    )


def test_planning_with_a_trained_model():
    main(
        [
            "fit",
            "--config=rssm.yaml",
            "--trainer.max_steps=1",
            "--model.warmup_steps=0",
            "--data.test_trials=1",
        ]
    )
    exec(blocks("methods/dreamer.md")[0], names := {})
    assert names["agent"].act([1, 0, 0]).shape == (1,) and names["agent"]._seen["plan"].shape[1] == 8


def test_planning_with_known_dynamics():
    exec(blocks("methods/planners.md")[0], names := {})
    assert names["actions"][0, :, 0].tolist() == pytest.approx([1, 1, 1], abs=0.01)
    assert (names["state"] - names["goal"]).norm() < 0.01


def test_scoring_frames_with_a_trained_vae():
    main(["fit", "--config=vae.yaml", "--total_steps=1", "--data.num_envs=2", "--data.test_trials=2"])
    exec(blocks("methods/skew-fit.md")[0], names := {})
    assert names["model"].log_likelihood(names["frames"]).isfinite().tolist() == [True]


@pytest.mark.slow
def test_the_tutorial(capsys):
    for line in (line for block in blocks("tutorial.md", "console") for line in block.splitlines()):
        main(shlex.split(line)[1:])
    assert "Adapting paid" in capsys.readouterr().out
    exec(blocks("tutorial.md")[1], names := {})
    assert names["before"] == pytest.approx({"mean": 0.75, "std": 0.43}, abs=0.12)
    assert names["after"]["mean"] == pytest.approx(1.2, abs=0.06) and names["after"]["std"] < 0.06
    for picture in ("heavy/pictures/return_by_task.png", "dropped/pictures/recovery.png"):
        assert Path(picture).exists()
    assert sum(result(Path("heavier"))["returns_by_episode"]) > -6
    exec(blocks("limits.md")[0], names)
    assert not any(names["flags"][:30]) and all(names["flags"][35:80]) and not any(names["flags"][-20:])
    main(shlex.split(blocks("limits.md", "console")[0])[1:])
    heaviest = table(Path("map/trust.csv"))[-1]
    assert (heaviest["value"], heaviest["out_of_range"]) == ("3.0", "1.0")
    main(*commands_of(DOCS / "export.md"))
    exec(blocks("export.md")[0], names)
    assert abs(names["observation"][0]) < 0.2
    session = onnxruntime.InferenceSession("drone.onnx")
    assert "reward" not in {each.name for each in session.get_inputs()}
    assert "task_estimate.payload.std" in {each.name for each in session.get_outputs()}


@pytest.mark.slow
def test_from_a_controller_and_its_logs(capsys):
    shutil.rmtree("machines")
    exec(blocks("controller.md")[0], {"__name__": "__main__"})
    for line in (line for block in blocks("controller.md", "console") for line in block.splitlines()):
        main(shlex.split(line)[1:])
    assert (
        len(table(Path("machines/estimates.csv"))) == 40
        and "The agent beat the baseline" in capsys.readouterr().out
    )
    assert result(Path("tuned"))["gain_over_baseline"]["low"] > 0 and Path("heater.onnx").exists()


def recipe(index, config=TINY):
    """A shell recipe. A file called pearl.yaml takes the shipped one's place, and keeps it short."""
    Path("pearl.yaml").write_text(config, encoding="utf-8")
    Path("recipe.sh").write_text(blocks("recipes.md", "bash")[index], encoding="utf-8")
    return ["bash", "recipe.sh"]


@posix
@pytest.mark.slow
def test_several_seeds():
    subprocess.run(recipe(0), check=True)
    assert [(row["name"], row["finished"]) for row in table(Path("report.csv"))] == [("pearl", "5")]


@posix
@pytest.mark.slow
def test_a_slurm_job_requeues_itself_and_then_finishes():
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("bin/scontrol").chmod(0o755)
    job = {"SLURM_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "3", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    job |= {
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
        "SLURM_JOB_NAME": "pearl",
        "SLURM_NTASKS_PER_NODE": "1",
    }
    command, run = recipe(1, TINY.replace("200", "8000")), Path("runs/pearl/seed-3")
    with subprocess.Popen(command, env=os.environ | job) as process:
        while not (run / "metrics.csv").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGUSR1)
    assert Path("requeued").read_text() == "requeue 77\n" and not (run / "result.json").exists()
    subprocess.run(command, env=os.environ | job, check=True)
    assert (result(run)["env_steps"], Path("requeued").read_text()) == (8000, "requeue 77\n")


@posix
@pytest.mark.slow
def test_two_nodes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = recipe(2, TINY + "trainer: {accelerator: cpu}\n")
    nodes = [
        subprocess.Popen(command, env=os.environ | cluster | {"NODE_RANK": str(rank)}) for rank in (1, 0)
    ]
    try:
        assert [node.wait(timeout=240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    (run,) = Path("runs/pearl").iterdir()
    assert result(run)["env_steps"] == 224 and model_in(run).warmup_steps == 40
    assert (
        len(lightmeta.storage.checkpoint.read_checkpoint(run / "checkpoints/last.ckpt")["lightmeta"]["ranks"])
        == 2
    )


@pytest.mark.slow
def test_an_optuna_search_never_sees_the_test_tasks(monkeypatch):
    monkeypatch.delattr(HeldOutTrials, "test_dataloader")
    exec(
        blocks("recipes.md")[0].replace("100_000", "8_000").replace("n_trials=20", "n_trials=3"), names := {}
    )
    values = [trial.value for trial in names["study"].trials]
    assert len(set(values)) == 3 and names["study"].best_value == max(values)


def test_the_site_builds_strictly():
    pytest.importorskip("mkdocs")
    python(
        "-m", "mkdocs", "build", "--strict", "-f", DOCS.parent / "mkdocs.yml", "-d", Path("site").resolve()
    )
    assert re.search(
        "latent_size.*The size of z", Path("site/reference/methods/index.html").read_text("utf-8"), re.DOTALL
    )
