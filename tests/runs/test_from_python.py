"""lightmeta.fit, test and compare."""

import json
import logging
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import documented
import lightmeta
import toys
from lightmeta import ConfigError, nn
from lightmeta.cli import main
from lightmeta.runs.configs.mappings import layers_of
from lightmeta.runs.configs.planning import Plan
from support import RUN, TINY, model_in, python, result, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
QUICK = {"data": {"env": "HiddenArm", "test_trials": 2, "val_trials": 2}}


@pytest.fixture(autouse=True)
def tiny():
    Path("tiny.yaml").write_text(TINY)


@pytest.mark.parametrize("config", ["default.yaml", "pearl.yaml"])
def test_a_run_is_the_command_lines_bit_for_bit(config):
    flags = [f"--data.{key}={value}" for key, value in QUICK["data"].items()]
    main(
        [
            "fit",
            f"--config={config}",
            *flags,
            "--model.hidden_sizes=[8]",
            "--total_steps=4e2",
            "--seed_everything=3",
        ]
    )
    torch.rand(5), np.random.rand(5)
    narrow = {"model": {"init_args": {"hidden_sizes": (8,)}}}
    run = lightmeta.fit(config, QUICK, narrow, total_steps=4e2, seed_everything=np.int64(3), out="mine")
    theirs = Path("runs", config.removesuffix(".yaml"), "seed-3")
    assert same_weights(model_in(run.folder), model_in(theirs)) and run.result["updates"] > 0
    assert run.folder == Path("mine").absolute() and run.result == result(run.folder)
    assert run.result["returns_by_episode"] == result(theirs)["returns_by_episode"]
    configs = [(each / "config.yaml").read_text() for each in (run.folder, theirs)]
    assert configs[0].replace("default_root_dir: mine", "default_root_dir: null") == configs[1]
    agents = run.agent(seed=0), lightmeta.load(theirs / "checkpoints/last.ckpt", seed=0)
    assert agents[0].act([0]) == agents[1].act([0])


def test_later_configs_win_and_keywords_win_over_all():
    late = {"total_steps": 90, "model.discount": 0.25, "data.env_kwargs.reward": 1e3}
    first = {"model": {"init_args": {"discount": 0.5}}, "data": {"env": "toys:Constant"}}
    run = lightmeta.fit(Path("tiny.yaml"), first, late, total_steps=60)
    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (run.folder, stored["total_steps"], model_in(RUN).discount) == (RUN.absolute(), 60, 0.25)
    assert repr(stored["data"]["init_args"]["env_kwargs"]) == "{'reward': 1000.0}"
    assert first == {"model": {"init_args": {"discount": 0.5}}, "data": {"env": "toys:Constant"}}


def test_a_mapping_reads_as_the_file_that_it_came_from():
    text = TINY + "follows_budget: true\ntrainer: {limit_val_batches: 1.0, val_check_interval: 1.0}\n"
    Path("whole.yaml").write_text(text.replace("3e-4", "0.0003"))
    plans = [
        Plan(layers_of([each], {"total_steps": 1e2}))
        for each in ("whole.yaml", yaml.safe_load(Path("whole.yaml").read_text()))
    ]
    assert repr(plans[0].settings) == repr(plans[1].settings) and plans[1].settings["planned_steps"] == 100


def test_each_interface_continues_the_others_run(capsys):
    lightmeta.fit("tiny.yaml", total_steps=100)
    main(["fit", "--config=tiny.yaml", "--total_steps=150"])
    run = lightmeta.fit("tiny.yaml")
    assert capsys.readouterr().out.count("Continuing PEARL") == 2
    assert same_weights(model_in(run.folder), model_in(lightmeta.fit("tiny.yaml", out="whole").folder))


def test_classes_and_parts_stand_for_their_names():
    settings = {"critic": nn.QCritic(members=3), "free_nats": 2}
    model = {"class_path": documented.FreeBitsPEARL, "init_args": settings}
    run = lightmeta.fit("tiny.yaml", {"model": model, "data": {"env": toys.TwoArms}}, total_steps=60)
    stored, model = yaml.safe_load((run.folder / "config.yaml").read_text()), model_in(run.folder)
    assert (type(model), model.critic.members, model.free_nats) == (documented.FreeBitsPEARL, 3, 2)
    assert stored["data"]["init_args"]["env"] == "toys:TwoArms"


@pytest.mark.parametrize(
    ("configs", "settings", "cause"),
    [
        ([], {}, "Name a config"),
        (["perl.yaml"], {}, "Did you mean pearl.yaml?"),
        (["tiny.yaml"], {"total_step": 5}, "Did you mean total_steps?"),
        (["tiny.yaml"], {"total_steps": 2.5}, "total_steps must be a whole number"),
        (["tiny.yaml"], {"print_config": True}, "print_config is not a setting"),
        (["tiny.yaml"], {"help": True}, "help is not a setting"),
        (["tiny.yaml", {"model.help": "PEARL"}], {}, "model.help is not a setting"),
        (["tiny.yaml", {"data": {"num_envs": 0}}], {}, "config 2: num_envs must be above 0"),
        (["tiny.yaml", {"data": {"env": lambda: None}}], {}, "data.env is <function"),
        (["tiny.yaml", {"data": {"env": toys.Wide()}}], {}, "which a config cannot hold"),
        ([["tiny.yaml"]], {}, "config 1 is ['tiny.yaml']"),
        (["tiny.yaml"], {"out": "s3://bucket"}, "must be a local path"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(configs, settings, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        lightmeta.fit(*configs, **settings)
    assert not Path("runs").exists()


class Impatient(toys.TwoSides):
    def step(self, action):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)


def test_the_caller_keeps_its_process():
    def state():
        return torch.get_num_threads(), signal.getsignal(signal.SIGINT), logging.getLogger("lightning").level

    before = state()
    lightmeta.fit("tiny.yaml", total_steps=1, cpu_threads=2)
    assert state() == before
    with pytest.raises(KeyboardInterrupt):
        lightmeta.fit("tiny.yaml", {"data": {"env": Impatient}}, out="stopped")
    assert state() == before


def test_a_test_gives_its_result_and_writes_only_if_asked():
    run = lightmeta.fit("tiny.yaml", total_steps=60)
    files, longer = sorted(Path().rglob("*")), {"data": {"episodes_per_trial": 5}}
    again = lightmeta.test(ckpt_path=run.checkpoint)
    assert again.result["returns_by_episode"] == run.result["returns_by_episode"]
    assert again.folder is None and sorted(Path().rglob("*")) == files
    ours = lightmeta.test(longer, ckpt_path=run.checkpoint, out="ours")
    main(["test", f"--ckpt_path={run.checkpoint}", "--data.episodes_per_trial=5", "--out=theirs"])
    assert ours.result == result(ours.folder) == result(Path("theirs"))
    assert len(ours.result["returns_by_episode"]) == 5 and ours.agent().act([0]).shape == (1,)
    with pytest.raises(ConfigError, match="Name a checkpoint"):
        lightmeta.test()


def test_seeds_and_a_comparison_give_their_runs():
    quiet = {"trainer": {"enable_progress_bar": False}}
    runs = lightmeta.fit("tiny.yaml", quiet, seeds=2, total_steps=60)
    assert [run.folder.name for run in runs] == ["seed-0", "seed-1"]
    study = lightmeta.compare("tiny.yaml", seeds=1, total_steps=60, out="out")
    assert study.result == json.loads((study.folder / "comparison.json").read_text())
    assert [*study.runs] == ["adaptive", "memoryless", "told"]
    assert same_weights(model_in(study.runs["adaptive"][0].folder), model_in(runs[0].folder))


SCRIPT = """
import lightmeta
print("started", file=open("starts", "a"))
run = lightmeta.fit("tiny.yaml", {"trainer": {"devices": 2, "accelerator": "cpu"}}, out="ours")
assert lightmeta.test({"trainer": {"devices": 2}}, ckpt_path=run.checkpoint).result["test_trials"]
print("returned", run.result["env_steps"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["script", "notebook"])
def test_two_devices_start_neither_a_script_nor_a_notebook_again(how):
    Path("script.py").write_text(SCRIPT)
    # Lightning takes an interactive Python for a notebook.
    command = [sys.executable, *(["script.py"] if how == "script" else ["-i"])]
    done = subprocess.run(command, input=SCRIPT, capture_output=True, text=True, timeout=300)
    assert "returned 224" in done.stdout and Path("starts").read_text() == "started\n", done.stderr
    python("-m", "lightmeta", "fit", "-c", "tiny.yaml", "--trainer.devices=2", "--trainer.accelerator=cpu")
    assert same_weights(model_in("ours"), model_in(RUN))
