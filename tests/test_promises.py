"""Programs written for a release keep working, and what it stored keeps opening. See docs/stability.md."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lightmeta
import public_api
import strangers
from lightmeta.catalog import METHODS
from lightmeta.cli import main
from lightmeta.storage.checkpoint import FORMAT_VERSION
from lightmeta.storage.recipe import import_class, rebuild
from stored_runs import behaviour, recorded
from support import RELEASED, result, stored_logs, table, trainer

CHECKPOINTS = sorted(RELEASED.glob("format-*/*.ckpt"))
RECORD = json.loads(public_api.RECORD.read_text(encoding="utf-8"))
if not public_api.HAS_META_WORLD:
    RECORD = {key: value for key, value in RECORD.items() if not re.match(r"env MetaWorld\w+\(", key)}


def breaks(record, api):
    changed = [
        f"{key} was {value}, and is {api.get(key, 'gone')}"
        for key, value in record.items()
        if api.get(key) != value
    ]
    demanded = [
        key
        for key in api.keys() - record.keys()
        if api[key].endswith("required") and key.partition("(")[0] in record
    ]
    return changed + [f"{key} is new and required" for key in demanded]


def test_nothing_public_has_gone_or_changed():
    assert breaks(RECORD, public_api.describe()) == []


def test_everything_public_is_recorded():
    assert public_api.describe().keys() - RECORD.keys() == set(), "Run tests/public_api.py."


def test_the_record_notices_a_break(monkeypatch):
    monkeypatch.setitem(lightmeta.SAC.__init__.__wrapped__.__kwdefaults__, "batch_size", 1)
    monkeypatch.delitem(lightmeta.TaskDataModule.__init__.__wrapped__.__kwdefaults__, "task_seed")
    monkeypatch.delattr(lightmeta.PEARL, "kl_loss")
    found = "\n".join(breaks(RECORD, public_api.describe()))
    assert "SAC(batch_size) was keyword, 256" in found and "PEARL.kl_loss was member, and is gone" in found
    assert "lightmeta test --data.task_seed" in found


def test_every_method_has_a_stored_checkpoint_of_this_format():
    paths = RELEASED.glob(f"format-{FORMAT_VERSION}/*.ckpt")
    stored = {type(lightmeta.Method.load_from_checkpoint(path)).__name__ for path in paths}
    assert stored == set(METHODS), "Run tests/stored_runs.py."


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[pytest.mark.slow] * (path.parent.name == f"format-{FORMAT_VERSION}"))
        for path in CHECKPOINTS
    ],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_stored_checkpoint_acts_the_same_and_resumes(path):
    trials, expected = recorded(path)
    np.testing.assert_allclose(behaviour(path, trials), expected, atol=1e-4, rtol=1e-4)
    stored_logs()
    entry = torch.load(path, weights_only=True)["lightmeta"]
    model, data = (
        lightmeta.Method.load_from_checkpoint(path),
        rebuild(import_class(entry["data"]["class_path"], object), entry["data"]),
    )
    trainer(entry["progress"]["env_steps"] + 20, limit_val_batches=0).fit(model, data, ckpt_path=path)
    assert model.updates > entry["progress"]["updates"] > 0


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("format-1/readings/*.ckpt")), ids=lambda path: path.stem
)
def test_an_agent_keeps_reading_categories_as_numbers_and_pixels_flat(path):
    """Format 1 read a MultiDiscrete as numbers and any grid of bytes as pixels, most methods unencoded."""
    entry = torch.load(path, weights_only=True)["lightmeta"]
    settings = entry["data"]["init_args"]
    env, played = getattr(strangers, settings["env"].partition(":")[2])(), []
    agent = lightmeta.load(path, deterministic=False, seed=0)
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        for _ in range(4):
            observation, reward, *ends, _ = env.step(action := agent.act(observation))
            agent.observe(reward, observation, *ends)
            played.append([action, *(value for part in agent.belief.values() for value in part)])
    np.testing.assert_allclose(played, np.load(path.with_suffix(".npy")), atol=1e-4)

    loaded = lightmeta.Method.load_from_checkpoint(path)
    trainer().test(loaded, lightmeta.TaskDataModule(**settings), verbose=False)
    # As a script and the command line do it: the model is built for today's spec, and then resumed.
    for source, more in [(path, 16), ("again.ckpt", 32)]:
        data = lightmeta.TaskDataModule(**settings)
        model = rebuild(type(loaded), entry["model"], spec=data.spec)
        fitted = trainer(entry["progress"]["env_steps"] + more, limit_val_batches=0)
        fitted.fit(model, data, ckpt_path=source)
        fitted.save_checkpoint("again.ckpt")
    assert model.updates > entry["progress"]["updates"]
    assert model.spec.observation_fields == loaded.spec.observation_fields
    assert model.state_dict().keys() == loaded.state_dict().keys()


@pytest.mark.parametrize("stored", sorted(RELEASED.glob("format-*/run")), ids=lambda path: path.parent.name)
def test_a_stored_run_is_reported_and_continued(stored):
    run = Path(shutil.copytree(stored, "run"))
    main(["report", "run"])
    assert float(table(Path("report.csv"))[0]["mean"]) == pytest.approx(
        sum(result(run)["returns_by_episode"]), abs=1e-4
    )
    rows, before = table(run / "metrics.csv"), result(run)
    main(["fit", "--config=run/config.yaml", "--trainer.default_root_dir=run", "--total_steps=300"])
    assert result(run).keys() >= before.keys() and result(run)["env_steps"] == 320
    assert all(
        old.items() <= new.items() for old, new in zip(rows[:-1], table(run / "metrics.csv"), strict=False)
    )


@pytest.mark.parametrize("stored", sorted(RELEASED.glob("dataset-*")), ids=lambda path: path.name)
def test_a_stored_dataset_opens_whole(stored):
    data = lightmeta.OfflineDataModule(stored, mixing="auto")
    assert (data.spec.grid_shape, data.spec.trial_steps, data.mixing) == ((5, 5), 16, "relabelling")
    for log in [*data.logs, *(log.replayed for log in data.logs)]:
        rewards = np.load(Path(log.name, "rewards.npy"))[:, 0]
        assert log.episodes[:, 1].sum() == len(rewards)
        assert np.array_equal(log.read(np.arange(len(rewards)))["reward"], rewards)
