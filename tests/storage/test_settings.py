"""A checkpoint holds resolved settings, and those of earlier releases are resolved as they were then."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import lightmeta
import subclasses
from lightmeta import Method, PredictiveSAC, nn
from lightmeta.cli import main
from lightmeta.methods import predictive_sac
from lightmeta.settings.comparing import flatten
from lightmeta.storage.migrations import migrate_config
from lightmeta.storage.recipe import settings_in
from stored_runs import behaviour, recorded
from support import RELEASED, SaveAt, fit, model_in, result, same_weights, small_data, table, trainer

SMALL = {"warmup_steps": 30, "replay_capacity": 200, "batch_size": 24, "learned_steps": 16}
STORED = RELEASED / "format-2" / "settings"


def body():
    return small_data("toys:Body", vary={"gain": {"uniform": [1, 3]}}, episode_steps=40, num_envs=1)


def change_every_rule(monkeypatch):
    monkeypatch.setattr(predictive_sac, "WINDOW_STEPS", 3)
    monkeypatch.setattr(predictive_sac, "NUMBER_ENTROPY", (9, 9))
    monkeypatch.setattr(predictive_sac, "default_heads", lambda *_: (None, None))
    for name in ("CompactEncoder", "EpsilonZGreedy"):
        monkeypatch.setattr(predictive_sac, name, None)
    for cls, name, value in [
        (PredictiveSAC, "normalize_observations", False),
        (lightmeta.ActorCriticMethod, "reward_scale", 9),
    ]:
        monkeypatch.setitem(cls.__init__.__wrapped__.__kwdefaults__, name, value)


@pytest.mark.parametrize("make", [lambda spec: PredictiveSAC(spec, **SMALL), subclasses.Narrow])
def test_a_stored_agent_outlasts_new_rules_and_defaults(make, monkeypatch):
    model = make((data := body()).spec)
    fit(model, data, 80).save_checkpoint("agent.ckpt")
    stored = settings_in(torch.load("agent.ckpt", weights_only=True)["lightmeta"]["model"])
    # These two follow the data, and neither reaches the agent.
    assert [name for name in sorted(stored) if "auto" in repr(stored[name])] == ["discount", "head_steps"]
    change_every_rule(monkeypatch)
    loaded = Method.load_from_checkpoint("agent.ckpt")
    names = ("discount", "target_entropy", "window_steps", "return_lambda", "reward_scale")
    assert [getattr(loaded, name) for name in names] == [getattr(model, name) for name in names]
    assert same_weights(model, loaded) and loaded.recipe() == model.recipe()


def test_a_loaded_run_resumes_with_the_horizon_that_it_had():
    def data():
        return small_data("CartPole-v1", episode_steps=200, num_envs=1)

    model = PredictiveSAC(
        data().spec,
        hidden_sizes=[4],
        **SMALL | {"warmup_steps": 0, "updates_per_step": 0.05, "head_steps": 1},
    )
    fit(model, data(), 900, callbacks=[SaveAt(1)])
    resumed = Method.load_from_checkpoint("middle.ckpt")
    trainer(900, limit_val_batches=0).fit(resumed, data(), ckpt_path="middle.ckpt")
    assert resumed.discount == model.discount > 0.97 and same_weights(model, resumed)


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("format-*/settings/*.ckpt")), ids=lambda path: path.stem
)
def test_an_earlier_agent_acts_the_same_under_new_rules(path, monkeypatch):
    change_every_rule(monkeypatch)
    trials, expected = recorded(path)
    np.testing.assert_allclose(behaviour(path, trials), expected, atol=1e-4, rtol=1e-4)


def settings_of(path):
    recipe = Method.load_from_checkpoint(path).recipe()
    return flatten(recipe["init_args"] | recipe.get("inherited", {}), without=())


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (
            STORED / "auto-body.ckpt",
            {"discount": 1 - 2**-3.5, "window_steps": 64, "head_steps": 4, "encoder.relay_steps": 32}
            | {
                "temperature": 1,
                "tune_temperature": True,
                "normalize_returns": False,
            }
            | {"exploration.epsilon": 0.05, "sampling.recency": 2, "critic_penalty": None},
        ),
        (
            STORED / "auto-greedy.ckpt",
            {"critic.class_path": "lightmeta.nn.CategoricalCritic", "sampling.luck_decay_steps": 500},
        ),
        (STORED / "auto-subclass.ckpt", {"recency": "mine", "sampling.recency": 2, "target_rate": 0.005}),
        (
            STORED / "tricks.ckpt",
            {"discount": 0.5, "redraw_steps": 1, "exploration.epsilon": 0.2, "exploration.stickiness": 0.5}
            | {"sampling.recency": 1, "sampling.luck_weight": 2, "sampling.luck_decay_steps": 400},
        ),
        (RELEASED / "format-1/settings/conservative-dqn.ckpt", {"critic_penalty.weight": 0.5}),
    ],
    ids=lambda each: getattr(each, "stem", ""),
)
def test_an_earlier_checkpoint_keeps_its_settings(path, expected):
    found = settings_of(path)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_an_earlier_checkpoint_keeps_both_of_its_penalties():
    gaps, conservative = Method.load_from_checkpoint(STORED / "auto-greedy.ckpt").penalties
    assert (type(gaps), gaps.weight, type(conservative), conservative.weight) == (
        nn.AdvantageLearning,
        0.6,
        nn.CQL,
        0.25,
    )


def test_an_earlier_default_continues_by_its_config_in_its_own_form(capsys):
    run = Path(shutil.copytree(STORED / "run-default", "run"))
    before = model_in(run)
    for steps in (300, 400):
        main(["fit", "--config=run/config.yaml", "--trainer.default_root_dir=run", f"--total_steps={steps}"])
    assert capsys.readouterr().out.count("Continuing") == 2 and result(run)["env_steps"] == 400
    after = model_in(run)
    assert after.encoder.recipe() == before.encoder.recipe() and not same_weights(before, after)


@pytest.mark.parametrize("name", ["auto-body", "auto-greedy"])
def test_an_earlier_default_resumes_and_is_fine_tuned_by_todays(name):
    path = STORED / f"{name}.ckpt"
    stored = torch.load(path, weights_only=True)["lightmeta"]
    data = lightmeta.TaskDataModule(**stored["data"]["init_args"])
    resumed = Method.load_from_checkpoint(path)
    scaled = {"normalize_observations": False, "normalize_returns": bool(resumed.normalizer.returns)}
    tuned = PredictiveSAC(data.spec, **SMALL, **scaled)
    tuned.init_from(path)
    assert type(tuned.encoder) is type(resumed.encoder) and same_weights(tuned.encoder, resumed.encoder)
    trainer(stored["progress"]["env_steps"] + 100, limit_val_batches=0).fit(resumed, data, ckpt_path=path)
    assert resumed.updates > stored["progress"]["updates"]
    assert not same_weights(tuned.encoder, resumed.encoder)


def test_an_earlier_run_continues_by_its_command_and_by_its_config_and_pools_with_new_seeds(capsys):
    run = Path(shutil.copytree(STORED / "run-pearl", "runs/pearl/seed-0"))
    command = ["fit", "--config=pearl.yaml", "--data.env=HiddenArm", "--model.hidden_sizes=[8]"]
    command += ["--data.test_trials=2", "--data.val_trials=2"]
    main([*command, "--total_steps=200", "--seed_everything=1"])
    main(["report", "runs"])
    assert [row["finished"] for row in table(Path("report.csv"))] == ["2"]
    shutil.copytree(run, "copy")
    main([*command, "--total_steps=300"])
    main(["fit", "--config=copy/config.yaml", "--trainer.default_root_dir=copy", "--total_steps=300"])
    assert capsys.readouterr().out.count("Continuing") == 2 and result(run)["env_steps"] == 300
    assert same_weights(model_in(run), model_in("copy"))
    sampling = yaml.safe_load((run / "config.yaml").read_text())["model"]["init_args"]["sampling"]
    assert sampling["init_args"]["luck_decay_steps"] == 160


class Fixing(lightmeta.SAC):
    def __init__(self, spec, **kwargs):
        super().__init__(spec, target_rate=0.02, **kwargs)


class Closed(lightmeta.SAC):
    def __init__(self, spec, *, batch_size=8, recency=0.0):
        super().__init__(spec, batch_size=batch_size)


def test_a_subclass_that_fixes_or_hides_settings_loads_its_bases_checkpoint():
    data = small_data("toys:TwoSides")
    fit(model := lightmeta.SAC(data.spec, batch_size=8), data, 1).save_checkpoint("agent.ckpt")
    fixing, closed = (cls.load_from_checkpoint("agent.ckpt") for cls in (Fixing, Closed))
    assert same_weights(model, closed) and (fixing.target_rate, closed.target_rate) == (0.02, 0.005)


def test_a_subclass_keeps_its_own_setting_in_an_earlier_config_and_a_search_its_space():
    config = yaml.safe_load((STORED / "run-pearl/config.yaml").read_text())
    assert migrate_config(config | {"space": {"model.recency": 1}})["space"] == {"model.sampling.recency": 1}
    config["model"]["class_path"] = "test_settings.Closed"
    settings = migrate_config(config)["model"]["init_args"]
    assert (settings["recency"], settings["sampling"]["init_args"]["recency"]) == (1, 0)


def test_an_earlier_checkpoint_keeps_the_defaults_of_its_time():
    assert Method.load_from_checkpoint(RELEASED / "format-1/rl2.ckpt").gae_lambda == 0.95
    assert lightmeta.RL2(small_data("Wind").spec).gae_lambda == 0.8
