"""A checkpoint is data: damage is noticed, and it runs nothing unasked."""

import shutil
import sys
from functools import reduce
from pathlib import Path

import pytest
import torch

import lightmeta
import support
from lightmeta import CheckpointError
from lightmeta.cli import main
from lightmeta.storage.trust import env_modules, own_modules, signature
from support import RELEASED, refusal

STORED = RELEASED / "format-1"
GONE = object()
MODULE = """\
import lightmeta, toys
open("ran", "w").close()
class Env(toys.Wide): pass
class Method(lightmeta.SAC): pass
class Critic(lightmeta.nn.QCritic): pass
"""
TEST = ["test", "--ckpt_path=theirs.ckpt"]


@pytest.fixture(autouse=True)
def module(monkeypatch):
    """A module that shows when it is imported."""
    Path("beside.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("beside", None)


def forget():
    del sys.modules["beside"]
    Path("ran").unlink()


def changed(changes, source=STORED / "sac.ckpt", target="theirs.ckpt"):
    checkpoint = torch.load(source, weights_only=True)
    for place, value in changes.items():
        *parents, key = place.split("/")
        block = reduce(lambda each, name: each[int(name) if name.isdigit() else name], parents, checkpoint)
        block.pop(key) if value is GONE else block.update({key: value})
    torch.save(checkpoint, target)
    return target


def recipe(class_path):
    return {"class_path": class_path, "init_args": {}, "omitted": []}


def test_a_flipped_bit_is_noticed_wherever_a_checkpoint_is_read(capsys):
    content = bytearray((STORED / "sac.ckpt").read_bytes())
    weight = max(torch.load(STORED / "sac.ckpt")["state_dict"].values(), key=torch.numel)
    content[content.index(weight.numpy().tobytes()) + 8] ^= 1
    Path("theirs.ckpt").write_bytes(content)
    for command in ("test", "export"):
        assert "checksums" in refusal(capsys, command, "--ckpt_path=theirs.ckpt")
    with pytest.raises(CheckpointError, match="checksums"):
        support.trainer(200).fit(*support.make("sac"), ckpt_path="theirs.ckpt")


CIRCLE = []
CIRCLE.append(CIRCLE)


@pytest.mark.parametrize(
    ("place", "value", "expected"),
    [
        ("state_dict", GONE, "state_dict is missing"),
        ("loops", GONE, "loops is missing"),
        ("lightmeta", [], "lightmeta cannot be of type list"),
        ("lightmeta/format", "1", "format cannot be of type str"),
        ("lightmeta/spec/observation_fields", GONE, "spec cannot be read"),
        ("lightmeta/model/class_path", None, "class_path cannot be"),
        ("lightmeta/data/omitted", GONE, "data.omitted is missing"),
        ("lightmeta/progress/updates", 1.5, "updates cannot be"),
        ("lightmeta/ranks/0/stores", GONE, "ranks.0.stores is missing"),
        ("lightmeta/model/init_args/hidden_sizes", CIRCLE, "nested too deeply"),
        (
            "lightmeta/model/init_args/critic",
            recipe("lightmeta.nn.QCritic") | {"init_args": 3},
            "cannot be used",
        ),
    ],
)
def test_a_missing_or_mistyped_entry_is_named(place, value, expected):
    with pytest.raises(CheckpointError, match=f"theirs.ckpt.*{expected}"):
        lightmeta.load(changed({place: value}))


def test_a_run_does_not_continue_from_a_checkpoint_without_its_replay(capsys):
    last = Path(shutil.copytree(STORED / "run", "run"), "checkpoints/last.ckpt")
    changed({"lightmeta/ranks/0/stores": {}}, last, last)
    command = ["fit", "--config=run/config.yaml", "--trainer.default_root_dir=run", "--total_steps=300"]
    assert "Cannot continue from" in refusal(capsys, *command)
    assert "total_steps: 200" in Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("place", "value", "module"),
    [
        ("model/class_path", "beside.Method", "beside"),
        ("model/class_path", "lightmeta.__main__.Method", "lightmeta.__main__"),
        ("model/init_args/critic", recipe("beside.Critic"), "beside"),
        ("data/class_path", "beside.Data", "beside"),
        ("data/init_args/env", "beside:Env", "beside"),
        ("data/init_args/env", "os:getcwd", "os"),
        ("data/init_args/wrappers", ["beside:Env", {"os:getcwd": {}}], "beside,os"),
    ],
)
def test_an_outside_name_needs_trust(place, value, module, capsys):
    changed({"lightmeta/data/init_args/env": "PointRobot", f"lightmeta/{place}": value})
    assert f"--trust={module} " in refusal(capsys, *TEST)
    assert not Path("ran").exists()


def test_a_checkpoint_within_a_checkpoint_needs_trust_too(capsys):
    changed({"lightmeta/model/class_path": "beside.Method"}, target="inner.ckpt")
    changed({"lightmeta/data/init_args/env": "PointRobot", "lightmeta/data/init_args/clusters": "inner.ckpt"})
    assert "--trust=beside" in refusal(capsys, *TEST)
    place = "lightmeta/model/init_args/vae_checkpoint"
    for inner, expected in {"inner.ckpt": "--trust=beside", "theirs.ckpt": "in a circle"}.items():
        with pytest.raises(CheckpointError, match=expected):
            lightmeta.load(changed({place: inner}, STORED / "borel.ckpt"))
    assert not Path("ran").exists()


def test_the_user_can_agree(capsys):
    changed({"lightmeta/model/class_path": "beside.Method", "lightmeta/data/init_args/env": "beside:Env"})
    for agreement in ("--trust=other,beside", "--data.env=beside:Env"):
        main([*TEST, agreement])
        assert "Return over" in capsys.readouterr().out
        forget()
    lightmeta.load("theirs.ckpt", trust=["beside"])
    assert type(lightmeta.Method.load_from_checkpoint("theirs.ckpt")).__module__ == "beside"


def test_ones_own_checkpoint_needs_no_flag(monkeypatch, capsys):
    data = support.small_data("beside:Env")
    model = sys.modules["beside"].Method(data.spec, hidden_sizes=[4], replay_capacity=100)
    fitted = support.fit(model, data, 1)
    fitted.save_checkpoint("theirs.ckpt")
    forget()
    main(TEST)
    forget()
    lightmeta.load("theirs.ckpt")
    forget()
    changed({"lightmeta/data/init_args/env_kwargs": {"path": "elsewhere"}}, "theirs.ckpt", "altered.ckpt")
    assert "--trust=beside" in refusal(capsys, "test", "--ckpt_path=altered.ckpt")
    for state in ("another_user", "beside.py/unwritable"):
        monkeypatch.setenv("XDG_STATE_HOME", str(Path(state).resolve()))
        assert "--trust=beside" in refusal(capsys, *TEST)
    fitted.save_checkpoint("unsigned.ckpt")
    assert torch.load("unsigned.ckpt")["lightmeta"]["signature"] is None


def test_saving_again_vouches_only_for_what_was_built():
    model = recipe("mine.Method") | {"init_args": {"note": {"class_path": "beside.Method"}}}
    entry = {"model": model, "data": None}
    assert own_modules(entry | {"signature": signature(entry)}) == {"mine"}
    assert env_modules({"env": "Pendulum-v1", "wrappers": "os:getcwd"}) == {"os"}
