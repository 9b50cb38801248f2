"""--init_from."""

from pathlib import Path

import pytest
import torch

import lightmeta
import toys
from lightmeta.cli import main
from lightmeta.cli.arguments import read_layers
from lightmeta.runs.configs.planning import Plan
from support import (
    RELEASED,
    RUN,
    TINY,
    fit,
    make,
    model_in,
    refusal,
    result,
    same_weights,
    small_data,
    trainer,
)

LAST = f"--init_from={RUN}/checkpoints/last.ckpt"


@pytest.fixture
def trained():
    Path("tiny.yaml").write_text(TINY)
    main(["fit", "--config=tiny.yaml", "--model.normalize_observations=true"])


def test_a_run_starts_from_the_weights_with_its_own_counters_and_continues_without_the_file(trained):
    flags = ["--config=tiny.yaml", "--model.normalize_observations=true", "--trainer.default_root_dir=new"]
    main(["fit", *flags, LAST, "--total_steps=32", "--seed_everything=1"])
    old, new = model_in(RUN), model_in("new")
    assert same_weights(old.policy, new.policy) and same_weights(old.critic, new.critic)
    assert new.normalizer.observations.count == old.normalizer.observations.count + 32
    assert (result(Path("new"))["env_steps"], result(Path("new"))["updates"]) == (32, 0)
    (RUN / "checkpoints/last.ckpt").unlink()
    main(["fit", *flags, LAST, "--seed_everything=1"])
    assert not same_weights(old.policy, model_in("new").policy)


def test_what_does_not_fit_is_named(trained, capsys):
    flags = [
        "fit",
        "--config=tiny.yaml",
        "--model.normalize_observations=true",
        "--trainer.default_root_dir=new",
    ]
    with pytest.raises(SystemExit):
        main([*flags, LAST, "--model.hidden_sizes=[9]"])
    assert "layers.0.weight has shape (2, 7, 8) there and has shape (2, 7, 9) here" in capsys.readouterr().err
    assert "observation_fields" in refusal(capsys, *flags, LAST, "--data.env=PointRobot")
    assert "none.ckpt is not a file" in refusal(capsys, *flags, "--init_from=none.ckpt")
    assert not Path("new/config.yaml").exists()


def test_the_warm_up_is_the_trained_agents_also_after_a_resume():
    first, data = make("sac")
    fit(first, data, 100).save_checkpoint("first.ckpt")
    (fresh, _), (resumed, _), (model, data) = (make("sac", warmup_steps=1000) for _ in range(3))
    model.init_from("first.ckpt")
    fit(model, data, 50).save_checkpoint("second.ckpt")
    trainer(60, limit_val_batches=0).fit(resumed, data, ckpt_path="second.ckpt")
    kinds = [type(each.collecting_agent()).__name__ for each in (fresh, model, resumed)]
    assert kinds == ["RandomAgent", "ReactiveAgent", "ReactiveAgent"]


def test_the_default_keeps_the_checkpoints_widths_at_any_budget():
    path = RELEASED / "format-2/settings/run-default/checkpoints/last.ckpt"
    flags = ["--config=default.yaml", "--data.env=HiddenArm", f"--init_from={path}", "--total_steps=3e5"]
    model = Plan(read_layers(flags)).build().model
    model.init_from(path)
    assert same_weights(model.critic, lightmeta.Method.load_from_checkpoint(path).critic)
    assert model.learning_rate_decay_steps == 300_000


@pytest.mark.parametrize("env", [toys.Cart, toys.Body])
@pytest.mark.parametrize("names", [[], ["mass"], ["gain", "mass"]])
def test_a_family_can_be_fine_tuned_on_one_system_or_on_other_parameters(env, names):
    def built(names):
        data = small_data(env, vary={name: {"uniform": [1, 2]} for name in names})
        settings = {"batch_size": 16, "learned_steps": 8, "hidden_sizes": [8], "normalize_observations": True}
        return lightmeta.PredictiveSAC(data.spec, warmup_steps=0, **settings), data

    (first, family), (model, data), (resumed, _) = built(["gain"]), built(names), built(names)
    fit(first, family, 32).save_checkpoint("first.ckpt")
    model.init_from("first.ckpt")
    lags = model.encoder.memories[0].window
    assert torch.equal(first.encoder.memories[0].filters[:, :lags], model.encoder.memories[0].filters)
    assert same_weights(first.encoder.read_out, model.encoder.read_out) and same_weights(
        first.policy, model.policy
    )
    assert same_weights(first.critic, model.critic) and model.normalizer.tasks.count == 0
    assert not (names and same_weights(first.task_predictor, model.task_predictor))
    fit(model, data, 32).save_checkpoint("second.ckpt")
    trainer(64, limit_val_batches=0).fit(resumed, data, ckpt_path="second.ckpt")
    assert resumed.updates > model.updates


def test_a_released_checkpoint_can_be_the_start():
    path, (model, _) = RELEASED / "format-1/rl2.ckpt", make("rl2")
    model.init_from(path)
    assert torch.equal(
        model.value_function[0].weight, lightmeta.RL2.load_from_checkpoint(path).value_function[0].weight
    )
