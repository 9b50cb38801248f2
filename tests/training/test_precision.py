"""Mixed precision: what stays in float32, and when a run chooses it."""

import pytest
import torch
from lightning.pytorch import Callback

import lightmeta
from lightmeta.nn.layers import MLP, StackedMLP
from lightmeta.training import precision
from lightmeta.training.recording import Recording
from support import same_weights


@pytest.mark.parametrize("make", [lambda: MLP(2, [4], 2), lambda: StackedMLP(2, 2, [4], 2)])
def test_an_output_is_not_rounded(make):
    network = make()
    *_, weight, bias = network.parameters()
    weight.data.zero_(), bias.data.fill_(1001.25)
    with torch.autocast("cpu", torch.bfloat16):
        assert network(torch.ones(3, 2)).unique().tolist() == [1001.25]


def test_a_replayed_relu_gives_the_values_of_torchs():
    inputs, gradient = torch.randn(2, 5, 8).bfloat16()
    inputs[0, :4] = torch.tensor([0, -0.0, 1e-38, -1e-38])

    def passes():
        given = inputs.clone().requires_grad_()
        outputs = [given.relu(), (2 * given).relu_()]
        return torch.stack([*outputs, *torch.autograd.grad(outputs, given, [gradient] * 2)]).detach()

    with Recording() as recording:
        recorded = passes()
    (replayed,) = recording.finish(recorded)
    inputs.neg_()
    recording.replay()
    assert torch.equal(replayed, passes()) and not torch.equal(replayed, recorded)


class Mine(lightmeta.SAC):
    pass


class Noting(Callback):
    def on_train_start(self, trainer, _):
        Noting.precision = trainer.precision


def run(method="lightmeta.SAC", width=112, steps=40, **trainer):
    model = {"class_path": method, "init_args": {"hidden_sizes": [width] * 2, "warmup_steps": 20}}
    model["init_args"] |= {"updates_per_step": 0.3}
    data = {"env": "Pendulum-v1", "episode_steps": 10, "num_envs": 1}
    trainer |= {"callbacks": [f"{__name__}.Noting"], "limit_val_batches": 0, "limit_test_batches": 0}
    config = {"model": model, "data": data, "trainer": trainer | {"accelerator": "cpu"}}
    return lightmeta.fit(config, total_steps=steps)


@pytest.mark.parametrize(
    ("has_it", "settings", "expected"),
    [
        (True, {}, "bf16-mixed"),
        (False, {}, "32-true"),
        (True, {"width": 64}, "32-true"),
        (True, {"precision": "32-true"}, "32-true"),
        (True, {"method": "lightmeta.PEARL"}, "32-true"),
        (True, {"method": f"{__name__}.Mine"}, "32-true"),
    ],
)
def test_a_run_takes_bf16_where_it_pays_and_is_known_to_learn(has_it, settings, expected, monkeypatch):
    monkeypatch.setattr(precision, "has_bf16", lambda: has_it)
    run(steps=10, **settings)
    assert Noting.precision == expected


@pytest.mark.parametrize(("had_it", "expected"), [(False, "32-true"), (True, "bf16-mixed")])
def test_a_run_goes_on_in_the_precision_that_it_began_in(had_it, expected, monkeypatch):
    for has_it, steps in ((had_it, 10), (not had_it, 20)):
        monkeypatch.setattr(precision, "has_bf16", lambda has_it=has_it: has_it)
        assert run(steps=steps).result["env_steps"] == steps and Noting.precision == expected


def test_such_a_run_resumes_exactly(monkeypatch):
    monkeypatch.setattr(precision, "has_bf16", lambda: True)
    run(default_root_dir="halves")
    runs = [run(steps=60, default_root_dir=name) for name in ("halves", "whole")]
    assert same_weights(
        *(lightmeta.SAC.load_from_checkpoint(r.folder / "checkpoints/last.ckpt") for r in runs)
    )


@pytest.mark.parametrize(
    ("width", "rounds", "inside"), [(128, False, True), (64, False, False), (128, True, False)]
)
def test_wide_float32_products_go_through_onednn_only_if_it_rounds_none(width, rounds, inside, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True, "sse4a": True})
    monkeypatch.setattr(precision, "_rounds", lambda: rounds)
    products = torch.backends.mkldnn.matmul
    before = products.fp32_precision
    with precision.fastest_products(MLP(2, [width] * 2, 2)):
        assert (products.fp32_precision != before) == inside
    assert products.fp32_precision == before


def test_the_fastest_products_are_as_exact_as_any():
    first, second = torch.randn(2, 256, 256)
    with precision.fastest_products(MLP(2, [256] * 2, 2)):
        torch.testing.assert_close(
            first @ second, (first.double() @ second.double()).float(), atol=2e-4, rtol=0
        )
