"""Settings arrive as they were typed, and absurd ones are refused at once."""

import io
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lightmeta
import strangers
import support
import toys
from lightmeta.cli import main
from lightmeta.cli.arguments import read_layers
from lightmeta.cli.check_env import checking_parser
from lightmeta.runs.configs.files import read_config
from lightmeta.runs.configs.parsing import parse
from lightmeta.runs.configs.planning import fit_parser
from support import refusal

TYPED = r"""{a: '007', b: 'no', c: .inf, d: .nan, e: {0: 1.5, '0': x}, f: 1e3, g: '1e3', h: '[1]', i: null,
      j: "two\n\nlines é", k: {class_path: a.B}, l: [], m: ''}"""
MEANT = {"a": "007", "b": "no", "c": np.inf, "d": np.nan, "e": {0: 1.5, "0": "x"}, "f": 1000.0, "g": "1e3"}
MEANT |= {"h": "[1]", "i": None, "j": "two\n\nlines é", "k": {"class_path": "a.B"}, "l": [], "m": ""}
SMALL = """\
total_steps: 1
model: {class_path: lightmeta.SAC, init_args: {hidden_sizes: [4], replay_capacity: 100}}
trainer: {limit_test_batches: 0}
data:
  env: test_configs:Listens
  num_envs: 1
  val_trials: 1
  test_trials: 1
"""


class Listens(toys.Wide):
    heard = None

    def __init__(self, **arguments):
        super().__init__()
        Listens.heard = repr(arguments)


def data_of(flags):
    config = parse(parser := checking_parser(), read_layers(flags))
    return SimpleNamespace(**parser.settings(config)["data"])


def heard(*arguments):
    Listens.heard = None
    main(arguments)
    return Listens.heard


def test_an_env_gets_its_arguments_as_typed_in_every_command(capsys):
    Path("mine.yaml").write_text(f"{SMALL}  env_kwargs: {TYPED}\n", encoding="utf-8")
    assert heard("fit", "--config=mine.yaml", "--trainer.default_root_dir=run") == repr(MEANT)
    assert heard("fit", "--config=run/config.yaml") == repr(MEANT)
    assert "Continuing" in capsys.readouterr().out
    test = ["test", "--ckpt_path=run/checkpoints/last.ckpt", "--data.env_kwargs.a='1'"]
    assert heard(*test, "--data.env_kwargs.n.o=2") == repr(MEANT | {"a": "1", "n": {"o": 2}})


def test_pythons_types_survive_a_checkpoint():
    given = {"size": (3, 4), "goal": np.ones(2, "f"), "mass": np.float32(2), "maps": [Path("a.xml")]}
    data = support.small_data("test_configs:Listens", env_kwargs=given)
    model = lightmeta.SAC(data.spec, hidden_sizes=[4], replay_capacity=100)
    support.fit(model, data, 1).save_checkpoint("agent.ckpt")
    assert heard("test", "--ckpt_path=agent.ckpt") == repr(given)


def test_tasks_and_distributions_keep_their_types():
    flags = ["--data.env=Wind", "--data.test_tasks=['007', {1: .inf}]", "--data.test_tasks+='no'"]
    flags += ["--data.vary={g: {choice: ['1', 1e3]}}", "--data.val_tasks=1e1"]
    data = data_of(flags)
    expected = [["007", {1: np.inf}, "no"], {"g": {"choice": ["1", 1000.0]}}, 10]
    assert repr([data.test_tasks, data.vary, data.val_tasks]) == repr(expected)


def test_a_blank_is_ignored_and_null_is_not():
    text = "total_steps:\nmodel:\n  init_args:\ndata:\n  num_envs:\n  vary: null\n  env_kwargs: {a: , b:3}\n"
    Path("mine.yaml").write_text(text)
    assert read_config(Path("mine.yaml")) == {
        "model": {},
        "data": {"vary": None, "env_kwargs": {"b:3": None}},
    }


def test_a_tab_may_follow_a_key_or_a_value():
    Path("mine.yaml").write_text("total_steps:\t1000\t# enough\n")
    assert read_config(Path("mine.yaml")) == {"total_steps": 1000}


def chain(count, item):
    return "a0: &a0 x\n" + "".join(
        f"a{n + 1}: &a{n + 1} {item.replace('@', f'*a{n}')}\n" for n in range(count)
    )


ABSURD = {
    "nested more than 50 deep": "a: " + "[" * 51 + "]" * 51,
    "line 51: settings are nested": chain(60, "[@]"),
    "past 1,000,000 values": chain(30, "[@, @]"),
    "or 32 MiB": chain(10, "[@, @]").replace("x", "x" * 10**5),
    "*a is used inside itself": "data: &a {env_kwargs: [*a]}",
    "does not fit its YAML type": "total_steps: !!int many",
}


@pytest.mark.parametrize("expected", ABSURD)
def test_an_absurd_config_is_refused(expected, capsys):
    Path("mine.yaml").write_text(ABSURD[expected])
    assert expected in refusal(capsys, "fit", "--config=mine.yaml")


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--data.num_envs=null", "num_envs cannot be null"),
        pytest.param("--data.env_kwargs=" + "[" * 5000, "nested more than 50 deep", id="nested"),
        ("--model.hidden_sizes=[8, 1000000]", "hidden_sizes must be at most 16,384"),
        ("--data.env_kwargs=[1, '2']", "env_kwargs must be a mapping, but is [1, '2']"),
    ],
)
def test_a_bad_value_is_named(flag, expected, capsys):
    Path("mine.yaml").write_text(SMALL)
    assert expected in refusal(capsys, "fit", "--config=mine.yaml", flag)


def test_sizes_are_limited_in_python_too_but_only_ours():
    class Mine(lightmeta.nn.Part):
        def __init__(self, size):
            super().__init__()

    Mine(size=10**9)
    for settings in ({"members": 10**6}, {"hidden_sizes": [1] * 300}, {"hidden_sizes": [16_000] * 4}):
        with pytest.raises(lightmeta.ConfigError, match=next(iter(settings))):
            lightmeta.nn.QCritic(**settings) if "members" in settings else lightmeta.SAC(None, **settings)


def test_help_survives_an_output_without_unicode_and_an_earlier_listing(monkeypatch):
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252", write_through=True)
    )
    main(["list"])
    with pytest.raises(SystemExit) as stop:
        main(["fit", "--model.help", "PEARL"])
    assert stop.value.code == 0 and rb"\u03b3" in printed.getvalue()


def test_no_number_is_read_in_base_60_or_8(capsys):
    flags = ["--data.env=CartPole-v1", "--data.hide=[1:3]", "--data.num_envs=010"]
    flags += ["--data.env_kwargs={a: 010, b: 1:30.5}"]
    data = data_of(flags)
    assert (data.hide, data.num_envs, data.env_kwargs) == (["1:3"], 10, {"a": 10, "b": "1:30.5"})
    assert lightmeta.TaskDataModule(data.env, hide=data.hide).spec.observation_fields[0].hidden == (1, 2)
    Path("mine.yaml").write_text(f"{SMALL}  task_seed: 1:30\n")
    assert "mine.yaml has 1:30 where a number" in refusal(capsys, "check-env", "--config=mine.yaml")
    assert "has 1:3 where a number" in refusal(capsys, "check-env", "--data.env=Wind", "--data.num_envs=1:3")
    config = parse(fit_parser(), read_layers(["--config=sac.yaml", "--model.hidden_sizes=[010, 064]"]))
    assert list(config.model.init_args.hidden_sizes) == [10, 64]


def test_a_run_that_began_without_masks_says_so(capsys, monkeypatch):
    Path("mine.yaml").write_text(SMALL.replace("test_configs:Listens", "strangers:Locks"))
    command = ["fit", "--config=mine.yaml", "--trainer.default_root_dir=run"]
    with monkeypatch.context() as patch:
        patch.delattr(strangers.Locks, "action_masks")
        patch.setattr(strangers.Locks, "pay", lambda self, action: 0.0)
        main(command)
    assert "masks" not in capsys.readouterr().out
    monkeypatch.setattr(strangers.Locks, "pay", lambda self, action: 0.0)
    main([*command, "--total_steps=20"])
    assert capsys.readouterr().out.count("began without action masks") == 1
    monkeypatch.setattr(lightmeta, "export", lambda *_, **__: None)
    main(["export", "--ckpt_path=run/checkpoints/last.ckpt"])
    assert "has no action_mask input" in capsys.readouterr().out
