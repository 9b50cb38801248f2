"""--total_steps is the one knob: the shipped configs follow it, and a run keeps its first plan."""

import datetime
import shutil
from itertools import pairwise
from pathlib import Path

import lightning
import pytest
import yaml

import lightmeta
from lightmeta.callbacks import progress
from lightmeta.catalog import shipped_configs
from lightmeta.cli import main
from lightmeta.cli.arguments import read_layers
from lightmeta.runs.configs.budget import planned
from lightmeta.settings.comparing import flatten
from support import Rows, SaveAt, fit, make, model_in, refusal, result, same_weights, table, trainer

QUICK = ["--data.env=HiddenArm", "--model.hidden_sizes=[8]", "--data.test_trials=2", "--data.val_trials=2"]


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *arguments, "--print_config"])
    return flatten(yaml.safe_load(capsys.readouterr().out), without=())


def test_a_quarter_of_the_budget(capsys):
    settings = printed(capsys, "--config=pearl.yaml", "--total_steps=25e4")
    expected = {
        "model.learning_rate_decay_steps": 250_000,
        "model.entropy_decay_steps": 200_000,
        "model.warmup_steps": 25_000,
        "planned_steps": 250_000,
    }
    expected |= {"model.updates_per_step": 0.036, "data.num_envs": 64, "data.batches_per_epoch": 25}
    assert expected.items() <= settings.items() and settings["data.steps_per_batch"] == 3000


def test_a_larger_budget_stretches_only_the_schedules(capsys):
    own, longer = (printed(capsys, "--config=rl2.yaml", *flags) for flags in ([], ["--total_steps=1e7"]))
    changed = {key: value for key, value in longer.items() if own[key] != value}
    assert changed.pop("model.entropy_decay_steps") == 6_600_000
    assert changed == dict.fromkeys(
        ["total_steps", "planned_steps", "model.learning_rate_decay_steps"], 10_000_000
    )


def test_many_cheap_steps_keep_their_envs(capsys):
    assert printed(capsys, "--config=rl2.yaml", "--total_steps=3e6")["data.num_envs"] == 128


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--config=default.yaml"], 4000),
        (["--config=default.yaml", "--total_steps=1e5"], 10_000),
        (["--config=default.yaml", "--total_steps=2e4", "--data=lightmeta.OfflineDataModule"], 2000),
        (["--config=default.yaml", "--total_steps=2e4", "--data.steps_per_batch=7"], 7),
        (["--config=default.yaml", "--total_steps=2e4", "--data.num_envs=7"], 2000),
        (["--config=default.yaml", "--data.num_envs=7"], 4000),
        # Their stored runs go on only with the batches that they had.
        (["--config=pearl.yaml"], 12_000),
        (["--config=pearl.yaml", "--total_steps=600"], None),
    ],
)
def test_the_batches_of_logs(capsys, flags, expected):
    assert printed(capsys, *flags, "--data.path=logs")["data.steps_per_batch"] == expected


@pytest.mark.parametrize("budget", [39_999, 40_000, 40_001])
def test_the_default_obeys_num_envs_at_its_own_budget_too(capsys, budget):
    found = printed(capsys, "--config=default.yaml", f"--total_steps={budget}", "--data.num_envs=16")
    assert (found["data.num_envs"], found["data.steps_per_batch"]) == (16, None)


@pytest.mark.parametrize("more", [[], ["--data.num_envs=32"]])
def test_logs_of_long_trials_keep_to_the_budget(more):
    Path("logs.csv").write_text("x,u,r\n" + "".join(f"{step % 7},0.{step % 9},1\n" for step in range(201)))
    logs = ["--data.path=logs.csv", "--data.columns={observation: [x], action: [u], reward: r}"]
    quick = ["--model.updates_per_step=0.001", "--model.hidden_sizes=[8]", "--trainer.default_root_dir=run"]
    main(["fit", "--config=default.yaml", "--total_steps=2000", *logs, *quick, *more])
    assert result(Path("run"))["env_steps"] == 2000


def test_what_the_user_gave_is_kept(capsys):
    Path("mine.yaml").write_text("total_steps: 3e4\nmodel: {init_args: {warmup_steps: 7}}")
    settings = printed(capsys, "--config=default.yaml", "--config=mine.yaml", "--data.num_envs=99")
    assert [settings[key] for key in ("model.warmup_steps", "data.num_envs", "data.steps_per_batch")] == [
        7,
        99,
        None,
    ]
    assert settings["model.learning_rate_decay_steps"] == 30_000
    shutil.copy(shipped_configs()["pearl.yaml"], "pearl.yaml")
    assert printed(capsys, "--config=pearl.yaml", "--total_steps=25e4")["model.warmup_steps"] == 100_000


def default_for(steps, name="default.yaml"):
    return flatten(planned(read_layers([f"--config={name}"]), steps)[0].content, without=())


def test_the_default_is_one_learner_that_follows_the_budget_without_a_jump():
    plans = [default_for(round(1000 * 1.1**power)) for power in range(125)]
    assert {plan["model.class_path"] for plan in plans} == {"lightmeta.PredictiveSAC"}
    updates = [plan["planned_steps"] * plan["model.updates_per_step"] for plan in plans]
    assert all(1 < more / fewer < 1.11 for fewer, more in pairwise(updates))
    widths = [plan["model.hidden_sizes"][0] for plan in plans]
    assert all(wider - narrower in (0, 8) for narrower, wider in pairwise(widths))


def test_the_default_at_a_million_steps_is_predictive_sac():
    ours, theirs = default_for(1_000_000), default_for(None, "predictive-sac.yaml")
    del ours["total_steps"], theirs["total_steps"]
    assert ours == theirs | {"planned_steps": 1_000_000}


def test_a_setting_of_another_learner_is_refused_and_does_not_choose_it(capsys):
    said = refusal(capsys, "fit", "--config=default.yaml", "--total_steps=3e5", "--model.epochs=3")
    assert "epochs is not a setting of PredictiveSAC" in said


@pytest.mark.parametrize(("collecting", "is_named"), [(1.0, True), (9.0, False)])
def test_a_long_run_on_cheap_steps_is_pointed_to_rl2(collecting, is_named, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LONG", datetime.timedelta(seconds=-1))
    monkeypatch.setattr(progress, "MANY_STEPS", 100)
    seconds = {"collecting": collecting, "updating": 2.0}
    monkeypatch.setattr(lightmeta.PredictiveSAC, "seconds_by_phase", seconds)
    model, data = make("predictive-dqn")
    fit(model, data, 150, enable_progress_bar=True, callbacks=[progress.StepProgressBar()])
    assert ("rl2.yaml" in capsys.readouterr().out) == is_named


@pytest.mark.parametrize("name", sorted(shipped_configs().keys() - {"collect.yaml"}))
def test_every_shipped_config_anneals_within_a_tenth_of_its_budget(name):
    (own,) = layers = read_layers([f"--config={name}"])
    (short,) = planned(layers, own.content["total_steps"] // 10)
    before, after = (flatten(each.content, without=()) for each in (own, short))
    for key in (key for key in before if key.endswith(("decay_steps", "warmup_steps", "vae_steps"))):
        assert after[key] == pytest.approx(before[key] / 10, abs=1)
    assert after["data.batches_per_epoch"] <= max(8, round(before["data.batches_per_epoch"] / 10**0.5))
    if name.startswith("paper/"):
        assert all(after.get(key) == before.get(key) for key in ("model.updates_per_step", "data.num_envs"))


def test_a_run_keeps_its_first_plan_and_continues_exactly(capsys):
    quick = [*QUICK, "--model.head_steps=1"]
    main(["fit", "--config=default.yaml", *quick, "--total_steps=400"])
    said, run = capsys.readouterr().out, Path("runs/default/seed-0")
    assert "Planned for 400 env steps: model.learning_rate_decay_steps=400" in said
    assert "Estimated time" in said
    assert (
        result(run)["env_steps"] == 400
        and sum(bool(row["val/return"]) for row in table(run / "metrics.csv")) > 3
    )
    main(["fit", "--config=default.yaml", *quick, "--total_steps=600"])
    assert "Continuing" in (said := capsys.readouterr().out) and "To plan for 600" in said
    main(
        [
            "fit",
            "--config=default.yaml",
            *quick,
            "--total_steps=600",
            "--planned_steps=400",
            "--trainer.default_root_dir=whole",
        ]
    )
    assert same_weights(model_in(run), model_in("whole")) and model_in(run).learning_rate_decay_steps == 400


def test_a_quoted_budget_is_planned_for(capsys):
    Path("mine.yaml").write_text('total_steps: "20000"')
    settings = printed(capsys, "--config=default.yaml", "--config=mine.yaml")
    assert settings["model.learning_rate_decay_steps"] == 20_000


def test_a_config_of_fixed_numbers_cannot_be_planned_anew(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--config=pearl.yaml", "--total_steps=100", "--print_config"])
    Path("saved.yaml").write_text(capsys.readouterr().out)
    assert printed(capsys, "--config=saved.yaml", "--planned_steps=100", "--total_steps=300")
    said = refusal(capsys, "fit", "--config=saved.yaml", "--planned_steps=300")
    assert "--planned_steps=300: planned_steps would have no effect" in said


def test_a_run_from_before_plans_continues_with_the_configs_own_numbers():
    flags = ["fit", "--config=rl2.yaml", *QUICK, "--data.num_envs=4", "--trainer.default_root_dir=run"]
    main([*flags, "--total_steps=40", "--planned_steps=5e6"])
    for path in (Path("run/config.yaml"), Path("run/.settings.yaml")):
        path.write_text(path.read_text().replace("planned_steps: 5000000\n", ""))
    main([*flags, "--total_steps=80"])
    assert type(model_in("run")) is lightmeta.RL2 and result(Path("run"))["env_steps"] == 80


def test_batches_follow_the_length_of_trials_also_after_a_resume():
    def make():
        lightning.seed_everything(0, verbose=False)
        data = lightmeta.TaskDataModule("CartPole-v1", num_envs=16, steps_per_batch=100, batches_per_epoch=1)
        return lightmeta.PPO(data.spec, epochs=1), data

    model, data = make()
    fit(model, data, 900, logger=(logger := Rows()), callbacks=[SaveAt(4)])
    steps = [row["env_steps"] for row in logger.rows]
    assert steps[0] < 80 and 60 < (steps[-1] - steps[-5]) / 4 < 170
    resumed, data = make()
    trainer(900, limit_val_batches=0).fit(resumed, data, ckpt_path="middle.ckpt")
    assert same_weights(model, resumed)
