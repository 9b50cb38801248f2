import pytest
import torch

import documented
import lightmeta
from lightmeta import nn
from lightmeta.functional import Gaussian
from support import CASES, REPLAY, Rows, fit, make, returns_after, small_data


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


def test_the_on_policy_method_learns_what_ppo_cannot():
    settings = {"hidden_sizes": [16], "learning_rate": 1e-2, "batch_size": 256, "discount": 0.7}
    returns = [
        sum(returns_after(method, "toys:TwoArms", 20_000, {"num_envs": 64}, **settings)[1])
        for method in (documented.LastStepPPO, lightmeta.PPO)
    ]
    assert returns[0] > returns[1] + 1.5


@pytest.mark.parametrize(
    ("case", "memory"),
    [
        ("rl2", "encoder"),
        ("predictive-sac", "encoder"),
        ("recurrent-sac", "actor_encoder"),
        ("recurrent-sac", "critic_encoder"),
        ("varibad", "vae.encoder"),
        ("varibad-sac", "vae.encoder"),
        ("vae", "vae.encoder"),
        ("pearl", "encoder"),
        ("metacure", "encoder"),
    ],
)
def test_an_auxiliary_loss_trains_every_memory(case, memory):
    name, _, settings = CASES[case]

    def trained(weight):
        class Supervised(getattr(lightmeta, name)):
            def auxiliary_losses(self, trials, summaries):
                losses = documented.SupervisedRL2.auxiliary_losses(self, trials, summaries)
                return {"task_loss": weight * losses["task_loss"]}

        data = make(case)[1]
        model = Supervised(data.spec, **settings)
        model.probe = nn.MLP(model.summary_size, [], data.spec.task_size)
        fit(model, data, 100, logger=(logger := Rows()))
        return torch.nn.utils.parameters_to_vector(model.get_submodule(memory).parameters()), logger.rows[-1]

    (with_loss, row), (without, _) = trained(1), trained(0)
    assert row["train/task_loss"] > 0 and not torch.allclose(with_loss, without)


def test_the_supervised_memory_learns_the_task():
    data = small_data("toys:TwoSides", num_envs=32)
    model = documented.SupervisedRL2(
        data.spec, batch_size=64, normalize_observations=True, learning_rate=3e-3
    )
    fit(model, data, 4000, logger=(logger := Rows()))
    assert logger.rows[-1]["train/task_loss"] < 0.4 * logger.rows[0]["train/task_loss"]
