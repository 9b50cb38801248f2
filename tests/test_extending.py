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
