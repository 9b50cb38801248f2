"""lightmeta benchmark."""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import documented
import lightmeta
from lightmeta.cli import main
from support import TINY, model_in, refusal, result, same_weights, table

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
GRID = ["benchmark", "--methods=tiny.yaml,mine.yaml", "--envs=toys:TwoArms,cart.yaml", "--total_steps=60"]
MINE = "model: {class_path: lightmeta.SAC, init_args: {hidden_sizes: [4], warmup_steps: 30, batch_size: 4}}\n"


@pytest.fixture(autouse=True)
def files():
    Path("tiny.yaml").write_text(TINY)
    Path("mine.yaml").write_text(MINE + "data: {test_trials: 4, val_trials: 2}")
    Path("cart.yaml").write_text("data: {env: toys:Cart, vary: {gain: {uniform: [1, 3]}}, test_tasks: 4}")


def test_a_grid_is_the_runs_that_fit_makes_and_trains_only_what_is_new(capsys):
    main([*GRID, "--seeds=2", "--out=out"])
    rows = table(Path("out/table.csv"))
    assert [*rows[0]] == ["method", "env", "seeds", "mean", "low", "high"]
    pairs = [(method, env, "2") for env in ("toys:TwoArms", "cart") for method in ("tiny", "mine")]
    assert [(row["method"], row["env"], row["seeds"]) for row in rows] == pairs
    returns = [sum(result(Path(f"out/cart/mine/seed-{seed}"))["returns_by_episode"]) for seed in (0, 1)]
    # Student's t with one degree of freedom.
    mean, margin = np.mean(returns), 12.7062 * np.ptp(returns) / 2
    found = [float(rows[3][key]) for key in ("mean", "low", "high")]
    assert margin and found == pytest.approx([mean, mean - margin, mean + margin], rel=1e-4)
    alone = lightmeta.fit("mine.yaml", "cart.yaml", total_steps=60, seed_everything=1)
    assert same_weights(model_in(alone.folder), model_in("out/cart/mine/seed-1"))

    lines = Path("out/report.md").read_text(encoding="utf-8").splitlines()
    assert lines[0] == "| Method | toys:TwoArms | cart |" and len(lines) == 4
    assert f"{mean:.2f}".replace("-", "−") in lines[3].split("|")[3]
    assert r"Method & toys:TwoArms & cart \\" in Path("out/report.tex").read_text(encoding="utf-8")
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert 'id="grid"' in page and page.count('alt="Curves, on ') == 2
    assert "[8 of 8]" in capsys.readouterr().out

    before = model_in("out/cart/tiny/seed-0")
    methods = {"tiny": "tiny.yaml", "<b>=wider": ["tiny.yaml", {"model.hidden_sizes": [9]}]}
    study = lightmeta.benchmark(methods=methods, envs="cart.yaml", total_steps=60, seeds=1, out="out")
    assert [(row["method"], row["seeds"], row["low"]) for row in study.result] == [
        (name, 1, None) for name in methods
    ]
    assert model_in(study.runs["<b>=wider", "cart"][0].folder).policy.network[0].out_features == 9
    assert same_weights(before, model_in("out/cart/tiny/seed-0"))
    assert "<b>" not in Path("out/report.html").read_text(encoding="utf-8")
    assert "holds a run with other settings" in refusal(capsys, *GRID, "--model.discount=0.5", "--out=out")


class Diverging(lightmeta.SAC):
    def critic_loss(self, batch):
        return super().critic_loss(batch) * torch.nan


def test_a_run_that_fails_lets_the_others_finish_and_shows_in_the_table():
    broken = ["mine.yaml", {"model": {"class_path": Diverging}}]
    with pytest.raises(lightmeta.TrainingError, match="1 of 2 runs failed: broken on cart"):
        lightmeta.benchmark(
            methods={"broken": broken, "mine": "mine.yaml"}, envs=["cart.yaml"], total_steps=60, seeds=1
        )
    rows = table(Path("runs/benchmark/table.csv"))
    assert [(row["seeds"], bool(row["mean"])) for row in rows] == [("0", False), ("1", True)]
    assert "0 of 1 seeds" in Path("runs/benchmark/report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--methods=tiny.yaml,dqn.yaml --envs=Wind", "dqn on Wind: DQN needs Discrete actions"),
        ("--methods=tiny.yaml,perl.yaml", "Did you mean pearl.yaml?"),
        ("--methods=tiny.yaml --envs=Wnid", "tiny on Wnid: data.env=Wnid: Unknown env"),
        ("--methods=tiny.yaml,tiny.yaml", "methods has tiny.yaml twice"),
        ("--methods=,", "methods is empty"),
        ("--methods=tiny.yaml --envs=sac.yaml", "sac.yaml is among envs, but names a method"),
        ("--methods=tiny.yaml --envs=long.yaml", "long.yaml is among envs, but sets no data.env"),
        ("--methods=tiny.yaml --envs=Wind --data.env=GridNavi", "would replace every one of envs"),
        ("--methods=tiny.yaml --trainer.default_root_dir=a", "Set out"),
        ("--methods=tiny.yaml,tiny.yaml+long.yaml", "tiny and tiny+long differ in data.episodes_per_trial"),
        ("--methods=varibad-vae.yaml", "needs an agent that acts"),
        ("--methods=tiny.yaml --seeds=0", "seeds must be above 0"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(flags, cause, capsys):
    Path("long.yaml").write_text("data: {episodes_per_trial: 9}")
    assert cause.split(": ")[-1] in (said := refusal(capsys, "benchmark", *flags.split()))
    assert cause.split(": ")[0] in said and not Path("runs").exists()


def test_a_larger_budget_never_mixes_plans(capsys):
    command = [
        "benchmark",
        "--methods=pearl.yaml,mine.yaml",
        "--envs=HiddenArm",
        "--data.test_trials=2",
        "--seeds=1",
    ]
    main([*command, "--total_steps=40"])
    assert "set planned_steps to 40" in refusal(capsys, *command, "--total_steps=80")
    main([*command, "--total_steps=80", "--planned_steps=40"])
    assert result(Path("runs/benchmark/HiddenArm/pearl/seed-0"))["env_steps"] == 80


def test_a_method_of_ones_own_follows_the_budget_as_it_declares(capsys):
    Path("own.py").write_text("\n".join(documented.blocks("extending.md")))
    (config,) = [each for each in documented.blocks("extending.md", "yaml") if "follows_budget" in each]
    Path("own.yaml").write_text(re.sub(r"\bmine\.", "own.", config))
    with pytest.raises(SystemExit):
        main(["fit", "--config=own.yaml", "--data.env=Wind", "--total_steps=25e3", "--print_config"])
    settings = yaml.safe_load(capsys.readouterr().out)
    found = settings["model"]["init_args"]
    assert settings["data"]["init_args"]["steps_per_batch"] == 2500
    assert [found[key] for key in ("warmup_steps", "updates_per_step", "learning_rate_decay_steps")] == [
        1000,
        0.2,
        25_000,
    ]


@pytest.mark.slow
def test_a_killed_benchmark_continues_to_the_same_table():
    command = [*GRID[:3], "--total_steps=600", "--seeds=1", "--checkpoint_seconds=0"]
    with subprocess.Popen([sys.executable, "-m", "lightmeta", *command, "--out=killed"]) as process:
        while not [*Path().glob("killed/*/*/*/checkpoints/last.ckpt")] and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert not Path("killed/table.csv").exists()
    time.sleep(3)  # Its runs notice, and save.
    for out in ("killed", "whole"):
        main([*command, f"--out={out}"])
    assert table(Path("killed/table.csv")) == table(Path("whole/table.csv"))
