import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock

import documented
import lightmeta
import support
from lightmeta.catalog import FAMILIES, METHODS, shipped_configs
from lightmeta.cli import main
from support import RUN, TINY, model_in, python, refusal, result, same_weights, table


@pytest.fixture(autouse=True)
def tiny():
    Path("tiny.yaml").write_text(TINY, encoding="utf-8")


def fit(*flags, config="tiny.yaml"):
    main(["fit", "--config", config, *flags])


def test_a_run_leaves_a_complete_folder_and_no_warnings(capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".*LeafSpec")  # As the package does, when it is imported.
        fit("--data.env=PointRobot", "--total_steps=1e3")
    assert [str(warning.message) for warning in caught if warning.category is not DeprecationWarning] == []
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ["mean", "std", "min", "max", "oracle", "task-blind"])
    outcome, rows = result(), table(RUN / "metrics.csv")
    assert (outcome["env_steps"], outcome["updates"], len(outcome["returns_by_episode"])) == (1200, 116, 3)
    assert [int(row["env_steps"]) for row in rows] == [480, 960, 1200]
    for name in ["critic_loss", "actor_loss", "kl_loss", "entropy", "posterior_mean", "posterior_variance"]:
        assert all(row[f"train/{name}"] for row in rows)
    tasks = table(RUN / "tasks.csv")
    assert sum(float(row["return"]) for row in tasks) / 1000 == pytest.approx(
        sum(outcome["returns_by_episode"])
    )
    assert lightmeta.load(RUN / "checkpoints/best.ckpt").act([0, 0]).shape == (2,)
    assert "ranks" not in torch.load(RUN / "checkpoints/best.ckpt", weights_only=True)["lightmeta"]


def test_the_stored_config_repeats_the_run():
    fit("--seed_everything=3", "--trainer.default_root_dir=first")
    fit("--trainer.default_root_dir=second", config="first/config.yaml")
    assert same_weights(model_in("first"), model_in("second"))


def test_a_larger_budget_extends_a_run_exactly():
    fit()
    first = result()
    fit()
    assert result() == first
    fit("--total_steps=400")
    fit("--total_steps=400", "--trainer.default_root_dir=whole")
    assert same_weights(model_in(RUN), model_in("whole"))
    steps = [int(row["env_steps"]) for row in table(RUN / "metrics.csv")]
    assert steps == sorted(set(steps)) and steps[0] < 200 and steps[-1] == 416


def test_other_settings_never_overwrite_a_run(capsys):
    fit()
    before = (RUN / "checkpoints/last.ckpt").read_bytes()
    fit("--model.discount=0.5")
    assert model_in("runs/tiny/seed-0-2").discount == 0.5
    message = refusal(
        capsys, "fit", "-c", "tiny.yaml", "--model.discount=0.5", f"--trainer.default_root_dir={RUN}"
    )
    assert "model.discount is 0.99 there and 0.5 here" in message
    with FileLock(RUN / ".run.lock"):
        assert "Another process" in refusal(capsys, "fit", "-c", "tiny.yaml")
    assert (RUN / "checkpoints/last.ckpt").read_bytes() == before


def test_a_checkpoint_alone_gives_the_logged_score(capsys):
    fit("--data.env=PointRobot", "--model.normalize_observations=true")
    expected = result()["returns_by_episode"]
    shutil.move(RUN / "checkpoints/last.ckpt", "moved.ckpt")
    shutil.rmtree("runs")
    capsys.readouterr()
    main(["test", "--ckpt_path", "moved.ckpt", "--data.episodes_per_trial=5"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.strip()[:1].isdigit()]
    assert [float(row[1]) for row in rows[:3]] == pytest.approx(expected, abs=0.006)
    assert len(rows) == 5
    assert "was built for" in refusal(capsys, "test", "--ckpt_path=moved.ckpt", "--data.env=CartPole-v1")


def test_naming_another_env_drops_the_last_ones_settings():
    Path("first.yaml").write_text(
        "data: {env: toys:Constant, env_kwargs: {reward: 2}, episodes_per_trial: 7}"
    )
    fit("--config=first.yaml", "--data.env=toys:TwoArms")
    data = yaml.safe_load((RUN / "config.yaml").read_text())["data"]["init_args"]
    assert (data["env_kwargs"], data["episodes_per_trial"], data["num_envs"]) == (None, None, 4)


def test_a_subclass_and_a_part_are_named_from_the_command_line():
    Path("mine.py").write_text("\n".join(documented.blocks("extending.md")[:2]))
    fit(
        "--model=mine.FreeBitsPEARL",
        "--model.free_nats=2",
        "--model.critic=QCritic",
        "--model.critic.members=3",
    )
    model = model_in(RUN)
    assert (type(model).__module__, model.free_nats, model.warmup_steps) == ("mine", 2, 40)
    assert model.critic.members == 3


def test_tensorboard_gets_curves_and_pictures():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit("--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=board")
    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    steps = [int(row["env_steps"]) for row in table(RUN / "metrics.csv")]
    assert [event.step for event in events.Scalars("train/return")] == steps
    assert "return_by_episode" in events.Tags()["images"]


def test_a_model_that_does_not_act_reports_its_losses(capsys):
    fit(
        "--total_steps=2000", "--data.num_envs=8", "--trainer.default_root_dir=vae", config="varibad-vae.yaml"
    )
    assert result(Path("vae"))["returns_by_episode"] == []
    assert f"Test loss: {result(Path('vae'))['losses']['loss']:.4g}" in capsys.readouterr().out


# These three have tests of their own, which supply a dataset or an extra.
SELF_CONTAINED = sorted(shipped_configs().keys() - {"borel.yaml", "collect.yaml", "pearl-metaworld.yaml"})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("/" in name)) for name in SELF_CONTAINED]
)
def test_every_shipped_config_trains(name):
    settings = yaml.safe_load(shipped_configs()[name].read_text(encoding="utf-8"))
    flags = ["--trainer.max_steps=2", "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"]
    flags += ["--model.warmup_steps=0"] * ("warmup_steps" in settings["model"]["init_args"])
    fit(*flags, "--cpu_threads=1", "--data.num_envs=8", "--trainer.default_root_dir=run", config=name)
    assert torch.load("run/checkpoints/last.ckpt", weights_only=True)["global_step"] == 2
    # These three need images or single episodes of their family. Naming another env drops that.
    if name not in ("skew-fit.yaml", "vae.yaml", "clustering.yaml") and "/" not in name:
        assert not settings["data"].keys() & {"env_kwargs", "episodes_per_trial", "train_tasks"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in SELF_CONTAINED if "/" not in name])
def test_every_shipped_config_trains_and_is_tested_on_a_gpu(name):
    settings = yaml.safe_load(shipped_configs()[name].read_text(encoding="utf-8"))
    flags = ["--trainer.max_steps=12", "--data.test_trials=8", "--trainer.default_root_dir=run"]
    flags += ["--model.warmup_steps=0"] * ("warmup_steps" in settings["model"]["init_args"])
    fit(*flags, "--trainer.accelerator=cuda", config=name)
    assert torch.tensor(result(Path("run"))["returns_by_episode"]).isfinite().all()
    assert all(weight.isfinite().all() for weight in model_in("run").parameters())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            ["--config=perl.yaml"],
            "perl.yaml is neither a file nor a shipped config. Did you mean pearl.yaml?",
        ),
        (["--model.latent_sise=3"], "latent_sise is not a setting of PEARL. Did you mean latent_size?"),
        (["--total_step=3"], "Did you mean total_steps?"),
        (["--trainer.devicse=2"], "Did you mean trainer.devices?"),
        (["--data.env=PointRobt"], "Unknown env 'PointRobt'. Did you mean PointRobot?"),
        (["--data.env=nowhere:Env"], "No module named 'nowhere'"),
        (["--data.env=os:getcwd"], "must give a gymnasium.Env, but gave a str"),
        (["--data.env_kwargs={gravity: 3}"], "env_kwargs {'gravity': 3} do not fit"),
        (["--data.env=strangers:Console"], "Leave it out with data.hide: [note]"),
        (["--model=DQN"], "DQN needs Discrete actions"),
        (["--model=Nothing"], "Nothing, which is no such class"),
        (["--model.policy=CategoricalPolicy"], "needs Discrete actions"),
        (["--model.discount=1.5"], "--model.discount=1.5: discount must be between 0 and 1"),
        (["--model.latent_size=2.5"], "latent_size must be a whole number"),
        (["--model.context=recent"], "context must be 'trial', 'transitions'"),
        (["--model.critic=QCritic", "--model.critic.members=0"], "members must be above 0"),
        (["--model.replay_capacity=1e13"], "Lower replay_capacity"),
        (["--data.num_envs=0"], "num_envs must be above 0"),
        (["--total_steps=null"], "Training would never end"),
        (["--trainer.precision=bf16-true"], "Use 32-true, bf16-mixed or 16-mixed"),
        (["--trainer.accelerator=gpu", "--trainer.devices=64"], "--trainer.accelerator=cpu"),
        (["--trainer.gradient_clip_val=1"], "Set max_grad_norm"),
        (["other.yaml"], "Write --config other.yaml"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(flags, expected, capsys):
    assert expected in refusal(capsys, "fit", "--config=tiny.yaml", *flags)
    assert not list(Path().glob("runs/*/*/[!.]*"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("warmup_steps", "warmup_step", "tiny.yaml: model.warmup_step is not a setting of PEARL"),
        ("num_envs: 4", "num_envs: -4", "tiny.yaml: num_envs must be above 0"),
        ("  num_envs", "\tnum_envs", "tiny.yaml, line 11: there is a tab"),
        ("test_trials", "num_envs", "tiny.yaml, line 13: num_envs is set twice"),
        ("model:", "```yaml\nmodel:", "line 2: found character that cannot start any token, in '```yaml'"),
        ("total_steps: ", "total_steps:\xa0", "no-break space"),
        (TINY, "", "tiny.yaml is empty"),
    ],
)
def test_a_mistake_in_a_file_names_the_file(old, new, expected, capsys):
    Path("tiny.yaml").write_text(TINY.replace(old, new), encoding="utf-8")
    assert expected in refusal(capsys, "fit", "--config=tiny.yaml")


def test_a_missing_extra_names_the_install_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    monkeypatch.setitem(sys.modules, "metaworld", None)
    for name in ("bodies.base", "bodies.cheetah", "meta_world"):
        monkeypatch.delitem(sys.modules, f"lightmeta.envs.families.{name}", raising=False)
    assert "mujoco extra" in refusal(capsys, "fit", "--config=tiny.yaml", "--data.env=CheetahDir")
    assert "metaworld extra" in refusal(capsys, "fit", "--config=tiny.yaml", "--data.env=MetaWorldML1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(encoding, capsys):
    Path("mön essai.yml").write_bytes(TINY.replace("200", "2e2").replace("\n", "\r\n").encode(encoding))
    printed = []
    for name in ("tiny.yaml", "mön essai.yml"):
        with pytest.raises(SystemExit):
            fit("--print_config", config=name)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and "total_steps: 200\n" in printed[0]


def test_help_and_list_do_not_wait_for_torch():
    for command in ("--help", "list"):
        done = python("-X", "importtime", "-m", "lightmeta", command)
        assert " torch" not in done.stderr
    assert all(name in done.stdout for name in [*METHODS, *FAMILIES, "pearl.yaml"])


def test_a_data_setting_that_could_not_be_stored_is_asked_for(capsys):
    data = lightmeta.TaskDataModule("Wind", num_envs=2, env_kwargs={"goal_radius": torch.tensor(0.1)})
    support.fit(lightmeta.PEARL(data.spec), data, 1).save_checkpoint("agent.ckpt")
    assert "could not store data.env_kwargs" in refusal(capsys, "test", "--ckpt_path=agent.ckpt")
    main(["test", "--ckpt_path=agent.ckpt", "--data.env_kwargs.goal_radius=0.1", "--data.test_tasks=2"])
    assert "oracle" in capsys.readouterr().out
