import re
from pathlib import Path

import pytest
import torch

import documented
import lightmeta
from lightmeta.functional import Gaussian
from support import REPLAY, Rows, fit, returns_after, small_data


def test_the_overridden_loss_is_the_one_that_trains():
    data = small_data("toys:Wide")
    model = documented.FreeBitsPEARL(data.spec, free_nats=1000.0, kl_weight=0.5, **REPLAY)
    assert model.kl_loss(Gaussian(torch.zeros(2, 5), torch.ones(2, 5))) == 500
    fitted = fit(model, data, 100, logger=(logger := Rows()))
    assert logger.rows[-1]["train/kl_loss"] == pytest.approx(500)
    fitted.save_checkpoint("mine.ckpt")
    loaded = lightmeta.Method.load_from_checkpoint("mine.ckpt")
    assert (type(loaded), loaded.free_nats, loaded.kl_weight) == (documented.FreeBitsPEARL, 1000, 0.5)


def test_the_new_method_learns():
    _, returns = returns_after(documented.DDPG, "toys:Peak", 600, warmup_steps=200, batch_size=64)
    assert returns[0] > -0.02


def examples(page):
    return re.findall(r"```python\n(.*?)```", (documented.DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_usage_examples_run():
    names = {}
    for block in examples("usage.md"):
        exec(block, names)
    assert names["model"].updates > 0 and names["agent"].belief["variance"].max() < 1


def test_the_documented_env_is_a_family():
    Path("planets.py").write_text(examples("task-families.md")[0])
    data = lightmeta.TaskDataModule(
        "planets:Planets", test_tasks=[{"gravity": 0}, {"gravity": 20}], test_trials=2
    )
    speeds = data.evaluation_trials(lightmeta.SAC(data.spec).agent())["observation"][..., 2].abs().amax(1)
    assert speeds[0] < 2 < speeds[1]
