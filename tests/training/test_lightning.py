"""What a Lightning user expects either works, or is refused with the alternative. See docs/lightning.md."""

import copy
import datetime
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, SingleDeviceStrategy
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR, ReduceLROnPlateau
from torch.testing import assert_close

import lightmeta
from lightmeta import SAC, ConfigError
from lightmeta.training.hooks import OWN_HOOKS
from lightmeta.training.refusals import require_supported
from support import Rows, SaveAt, fit, same_weights, small_data, table, trainer

slow = partial(pytest.param, marks=pytest.mark.slow)


def tiny(kind=SAC, **settings):
    """Each batch of 16 steps earns 8 updates, and an epoch has two batches."""
    lightning.seed_everything(0, verbose=False)
    data = small_data("Pendulum-v1", batches_per_epoch=2)
    defaults = {"hidden_sizes": [8], "batch_size": 8, "warmup_steps": 0, "updates_per_step": 0.5}
    return kind(data.spec, **defaults | settings), data


def sac_with(**members):
    return type("Changed", (SAC,), members)


def rate(fitted):
    return fitted.optimizers[0].param_groups[0]["lr"]


def test_the_hooks_of_an_update_run_in_lightnings_order():
    shared = ["on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"]
    own = ["backward", "optimizer_step", "configure_gradient_clipping", "optimizer_zero_grad"]
    calls = []

    def noting(name):
        return lambda *args, **kwargs: calls.append(name) or getattr(SAC, name)(*args, **kwargs)

    callback = stock.LambdaCallback(**{name: lambda *_: calls.append("callback") for name in shared})
    model, data = tiny(sac_with(**{name: noting(name) for name in shared + own}))
    fit(model, data, None, max_steps=6, callbacks=[callback])
    assert calls == 6 * [
        *("callback", "on_before_backward", "backward", "callback", "on_after_backward", "optimizer_step"),
        *("callback", "on_before_optimizer_step", "configure_gradient_clipping"),
        *("callback", "on_before_zero_grad", "optimizer_zero_grad"),
    ]
    plain, data = tiny(capture=False)
    fit(plain, data, None, max_steps=6)
    assert same_weights(model, plain)


def test_the_optimizer_hook_sees_unscaled_gradients():
    norms = []
    note = stock.LambdaCallback(
        on_before_optimizer_step=lambda _, model, __: norms.append(float(model.log_temperature.grad))
    )
    for plugins in ([], [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=128))]):
        fit(*tiny(), None, max_steps=1, callbacks=[note], plugins=plugins)
    assert norms[1] == pytest.approx(norms[0], rel=0.05)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightnings_clipping_works_in_its_hook(precision):
    largest = []

    def clip(model, optimizer, **_):
        model.clip_gradients(optimizer, gradient_clip_val=1e-3, gradient_clip_algorithm="value")
        largest.append(max(weight.grad.abs().max() for weight in model.critic.parameters()))

    fit(*tiny(sac_with(configure_gradient_clipping=clip)), None, max_steps=2, precision=precision)
    assert largest == pytest.approx([1e-3] * 2)


@pytest.mark.parametrize("calls_super", [False, slow(True)])
def test_a_hook_may_be_overridden_with_or_without_super(calls_super):
    called = set()

    def override(name):
        return lambda *args, **kwargs: (
            called.add(name) or (calls_super and getattr(SAC, name)(*args, **kwargs))
        )

    def run(kind):
        (model, data), logger = tiny(kind, capture=False), Rows()
        trainer(16).fit(model, data)
        model.trainer.save_checkpoint("first.ckpt")
        (fitted := trainer(48, logger=logger)).fit(model, data, ckpt_path="first.ckpt")
        fitted.test(model, data, verbose=False)
        return model, [{name: row[name] for name in row.keys() - {"seconds"}} for row in logger.rows]

    (changed, rows), (plain, expected) = (
        run(sac_with(**{name: override(name) for name in OWN_HOOKS})),
        run(SAC),
    )
    assert called == set(OWN_HOOKS) and same_weights(changed, plain) and rows == expected


def test_checkpoints_come_every_so_many_updates_and_resume_exactly():
    whole, data = tiny()
    savers = [stock.ModelCheckpoint(f"{n}", "{step}", every_n_train_steps=n, save_top_k=-1) for n in (7, 10)]
    fit(whole, data, None, max_steps=22, callbacks=savers, enable_checkpointing=True)
    saved = {str(path) for path in Path().glob("*/*.ckpt")}
    assert saved == {str(Path(f"{n}/step={k}.ckpt")) for n in (7, 10) for k in range(n, 22, n)}
    resumed, data = tiny()
    trainer(max_steps=22, limit_val_batches=0).fit(resumed, data, ckpt_path="7/step=14.ckpt")
    assert same_weights(resumed, whole)


@pytest.mark.parametrize(("seconds", "steps"), [(0, [8, 16, 24]), (3600, [])])
def test_checkpoints_come_by_the_clock(seconds, steps):
    saver = stock.ModelCheckpoint(
        "saved", train_time_interval=datetime.timedelta(seconds=seconds), save_top_k=-1
    )
    fit(*tiny(), 48, callbacks=[saver], enable_checkpointing=True)
    assert sorted(torch.load(path)["global_step"] for path in Path().glob("saved/*")) == steps


@pytest.mark.parametrize(("monitor", "on_epoch_end"), [("train/return", True), ("train/critic_loss", False)])
def test_training_metrics_can_be_monitored(monitor, on_epoch_end):
    stopper = stock.EarlyStopping(monitor, min_delta=1e9, patience=1, check_on_train_epoch_end=on_epoch_end)
    model, data = tiny()
    trainer(1000, [stopper]).fit(model, data)
    assert model.env_steps == 64


def test_everything_is_logged_against_env_steps_beside_the_settings():
    given = {}

    class Steps(Rows):
        def log_metrics(self, metrics, step=None):
            self.rows += [(name, step) for name in metrics]

        def log_hyperparams(self, settings):
            given.update(settings)

    def log(trainer, model):
        model.log("mine", 1.0)
        trainer.logger.log_metrics({"placed": 1.0}, step=1000)

    watchers = [stock.LearningRateMonitor("step"), stock.LambdaCallback(on_train_epoch_end=log)]
    (model, data), logger = tiny(), Steps()
    (fitted := trainer(64, watchers, logger=logger, log_every_n_steps=2)).fit(model, data)
    fitted.test(model, data, verbose=False)
    expected = {"lr-Adam/critic": [16, 48], "test/return": [64], "placed": [1000, 1000]}
    expected |= {name: [32, 64] for name in ("mine", "train/return", "val/return")}
    assert {key: [step for name, step in logger.rows if name == key] for key in expected} == expected
    assert given["batch_size"] == 8 and given["data"]["env"] == "Pendulum-v1"
    assert "log_metrics" not in vars(logger)


def test_a_loaded_method_is_tested_at_its_own_env_steps():
    model, data = tiny()
    fit(model, data, 32, logger=CSVLogger("fit", version=0)).save_checkpoint("agent.ckpt", weights_only=True)
    assert "batch_size: 8" in Path("fit/lightning_logs/version_0/hparams.yaml").read_text()
    trainer(logger=CSVLogger("test", version=0)).test(
        SAC.load_from_checkpoint("agent.ckpt"), data, verbose=False
    )
    assert table(Path("test/lightning_logs/version_0/metrics.csv"))[0]["step"] == "32"


def scheduled(new=lambda optimizer: ExponentialLR(optimizer, 0.9), members=None, **config):
    def configure_optimizers(model):
        optimizer = SAC.configure_optimizers(model)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": new(optimizer), **config}}

    return sac_with(configure_optimizers=configure_optimizers, **members or {})


@pytest.mark.filterwarnings("error:Updates run eagerly")
@pytest.mark.parametrize(
    ("config", "steps"),
    [slow({}, 2), ({"interval": "step"}, 32), slow({"interval": "step", "frequency": 5}, 6)],
)
def test_a_scheduler_is_stepped_also_under_capture_and_after_a_resume(config, steps):
    kind = scheduled(**config)
    (eager, _), (captured, _), (resumed, data) = (tiny(kind, capture=each) for each in (False, True, True))
    for model in (eager, captured):
        lightning.seed_everything(0, verbose=False)
        assert rate(fit(model, data, 64, callbacks=[SaveAt(16)])) == pytest.approx(1e-3 * 0.9**steps)
    assert_close(captured.state_dict(), eager.state_dict(), atol=1e-6, rtol=0)
    trainer(64, limit_val_batches=0).fit(resumed, data, ckpt_path="middle.ckpt")
    assert same_weights(resumed, captured)


@pytest.mark.slow
def test_a_scheduler_of_the_momentum_runs_eagerly():
    kind = scheduled(partial(OneCycleLR, max_lr=0.01, total_steps=20), interval="step")
    with pytest.warns(UserWarning, match="eagerly.*scheduler"):
        captured = fit(*tiny(kind, capture=True), 32).model
    assert_close(captured.state_dict(), fit(*tiny(kind), 32).model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.slow
def test_a_scheduler_is_never_stepped_twice_in_silence():
    def update(model):
        metrics = SAC.update(model)
        model.lr_schedulers().step()
        return metrics

    assert rate(fit(*tiny(scheduled(members={"update": update})), 64)) == pytest.approx(1e-3 * 0.9**32)
    late = {"on_train_epoch_end": lambda model: model.lr_schedulers().step()}
    with pytest.raises(ConfigError, match="stepped twice"):
        fit(*tiny(scheduled(members=late)), 64)


def test_a_rate_that_a_callback_sets_decays_from_there():
    def halve(trainer, model):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2

    model, data = tiny(learning_rate_decay_steps=48)
    fitted = fit(model, data, None, max_epochs=2, callbacks=[stock.LambdaCallback(on_train_epoch_end=halve)])
    assert rate(fitted) == pytest.approx(1e-3 * 0.05 / 4)


def test_stochastic_weight_averaging_anneals_and_averages():
    starts = []
    note = stock.LambdaCallback(
        on_train_epoch_start=lambda _, model: starts.append(model.log_temperature.item())
    )
    averaging, (model, data) = stock.StochasticWeightAveraging(0.01, 1, annealing_epochs=1), tiny()
    assert rate(fit(model, data, None, max_epochs=3, callbacks=[note, averaging])) == pytest.approx(0.01)
    assert model.log_temperature.item() == pytest.approx(sum(starts) / 3)


def test_a_moving_average_follows_updates():
    averaging = stock.EMAWeightAveraging(update_every_n_steps=2)
    fit(*tiny(), 32, callbacks=[averaging])
    assert averaging._average_model.n_averaged == 8


class Thawing(stock.BaseFinetuning):
    def __init__(self, adds):
        super().__init__()
        self.adds = adds

    def freeze_before_training(self, model):
        self.freeze(model.policy.network)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            network, self.frozen = model.policy.network, copy.deepcopy(model.policy.network)
            self.unfreeze_and_add_param_group(network, optimizer) if self.adds else self.make_trainable(
                network
            )


@pytest.mark.slow
def test_a_network_that_is_unfrozen_learns_or_is_named():
    (model, data), thawing = tiny(), Thawing(adds=True)
    before = copy.deepcopy(model.policy.network)
    fit(model, data, 64, callbacks=[thawing])
    assert same_weights(thawing.frozen, before) and not same_weights(model.policy.network, before)
    with pytest.raises(ConfigError, match=r"policy\.network.*add_param_group"):
        fit(*tiny(), 64, callbacks=[Thawing(adds=False)])


@pytest.mark.parametrize(
    ("settings", "updates", "validations"),
    [
        ({"max_epochs": 1, "val_check_interval": 1}, 16, 2),
        ({"max_epochs": 2, "limit_train_batches": 1, "check_val_every_n_epoch": 2}, 16, 1),
        ({"steps": 16, "min_steps": 20}, 24, 2),
        ({"steps": 16, "min_epochs": 1}, 16, 1),
        ({"max_time": {"seconds": 0}}, 0, 0),
        ({"fast_dev_run": True}, 1, 1),
        ({"max_steps": 6, "detect_anomaly": True, "profiler": "simple", "limit_val_batches": 0}, 6, 0),
    ],
)
@pytest.mark.slow
def test_the_trainers_limits_hold(settings, updates, validations):
    seen, (model, data) = [], tiny()
    trainer(callbacks=[stock.LambdaCallback(on_validation_end=lambda *_: seen.append(1))], **settings).fit(
        model, data
    )
    assert (model.updates, len(seen)) == (updates, validations)


@pytest.mark.slow
def test_the_callbacks_that_only_watch_change_nothing():
    watchers = [stock.DeviceStatsMonitor(cpu_stats=True), stock.OnExceptionCheckpoint("."), stock.Timer()]
    (model, data), logger = tiny(), Rows()
    shown = {"enable_progress_bar": True, "enable_model_summary": True, "enable_checkpointing": True}
    trainer(32, watchers, logger=logger, log_every_n_steps=1, **shown).fit(model, data)
    assert any("cpu_percent" in name for row in logger.rows for name in row)
    assert same_weights(model, fit(*tiny(), 32).model)


def test_a_second_fit_says_if_max_steps_leaves_it_nothing():
    model, data = tiny()
    fit(model, data, None, max_steps=2)
    with pytest.raises(ConfigError, match="earlier fits"):
        fit(model, data, None, max_steps=2)


def test_a_store_from_the_constructor_does_not_stand_in_for_replay():
    model, data = tiny()
    model.scaler = own = torch.amp.GradScaler("cpu")
    fit(model, data, 16)
    assert len(model.replay) == 16 and model.scaler is own


HALF = {"plugins": [MixedPrecision("16-mixed", "cpu")]}
WRAP = stock.LambdaCallback(
    on_train_start=lambda trainer, model: setattr(trainer.strategy, "model", torch.nn.Sequential(model))
)
REFUSED = {
    "Sequential would never be called": (tiny, {"callbacks": [WRAP]}),
    "max_grad_norm instead": (tiny, {"gradient_clip_val": 1.0}),
    "accumulate_grad_batches.*batch size": (tiny, {"accumulate_grad_batches": 2}),
    "train_tasks=1": (tiny, {"overfit_batches": 1}),
    "bf16-mixed or": (tiny, {"precision": "64-true"}),
    "Scheduler.*batch size": (tiny, {"callbacks": [stock.GradientAccumulationScheduler({0: 2})]}),
    "hidden_sizes": (tiny, {"callbacks": [stock.ModelPruning("l1_unstructured")]}),
    "val/return": (tiny, {"callbacks": [stock.LearningRateFinder()]}),
    "num_envs": (tiny, {"callbacks": [stock.BatchSizeFinder()]}),
    "Spike.*max_grad_norm": (tiny, {"callbacks": [stock.SpikeDetection()]}),
    "accelerator='cpu'": (tiny, {"strategy": SingleDeviceStrategy("mps")}),
    "on_validation_end": (partial(tiny, scheduled(ReduceLROnPlateau)), {}),
    "decay_steps to None": (partial(tiny, scheduled(), learning_rate_decay_steps=9), {}),
    "Adam or SGD": (
        partial(tiny, sac_with(configure_optimizers=lambda m: torch.optim.LBFGS(m.parameters()))),
        {},
    ),
    "Use bf16-mixed": (partial(tiny, sac_with(optimizer_step=print)), HALF),
    "self.minimize": (partial(tiny, sac_with(automatic_optimization=property(bool, lambda *_: None))), {}),
}


@pytest.mark.parametrize("alternative", REFUSED)
def test_what_cannot_work_is_refused_before_any_step(alternative):
    new, settings = REFUSED[alternative]
    model, data = new()
    with pytest.raises(ConfigError, match=alternative) as refusal:
        fit(model, data, 16, **settings)
    assert model.env_steps == 0 and "\n" not in str(refusal.value)


@pytest.mark.parametrize("kind", [DeepSpeedStrategy, FSDPStrategy, DDPStrategy])
def test_a_strategy_whose_work_would_be_dropped_is_refused(kind):
    stock_trainer = trainer(strategy=DDPStrategy(ddp_comm_hook=print))
    # The others need a GPU to be constructed.
    stock_trainer.strategy.__class__ = kind
    with pytest.raises(ConfigError, match="strategy='ddp'"):
        require_supported(stock_trainer)


@pytest.mark.slow
def test_predicting_and_compiling_the_whole_method_are_refused():
    model, data = tiny()
    with pytest.raises(ConfigError, match=r"lightmeta\.load"):
        trainer().predict(model, data)
    with pytest.raises(lightmeta.ConfigError, match="compile_losses"):
        fit(torch.compile(model, backend="eager"), data, 16)
