"""The private names of other libraries that the package uses. An upgrade that moves one fails here."""

import argparse
import datetime
import inspect
import signal
from types import SimpleNamespace

import gymnasium
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.compile import from_compiled
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightmeta import internals
from support import make, trainer


def test_every_kind_of_hook_is_found():
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    kinds = {
        internals.module_hooks: (layer, ["forward", "forward_pre", "full_backward", "full_backward_pre"]),
        internals.optimizer_hooks: (optimizer, ["step_pre", "step_post"]),
        internals.weight_hooks: (layer.weight, ["", "post_accumulate_grad"]),
    }
    for find, (owner, names) in kinds.items():
        for name in names:
            with getattr(owner, f"register_{name}_hook".replace("__", "_"))(lambda *_: None):
                assert len(find(owner)) == 1
        assert find(owner) == []
    with torch.nn.modules.module.register_module_forward_hook(print), register_optimizer_step_pre_hook(repr):
        assert internals.global_hooks() == [print, repr]


def test_norms():
    assert internals.norms([torch.ones(4), torch.ones(9)]).tolist() == [2, 3]


def test_torchs_kernels_and_weight_tables():
    targets, layer = [torch.zeros(1), torch.ones(1)], torch.nn.Linear(1, 1, bias=False)
    internals.lerp_each(targets, [torch.tensor([4.0])] * 2, 0.25)
    assert torch.cat(targets).tolist() == [1, 1.75]
    internals.copy_each(targets, [torch.tensor([4.0]), torch.tensor([5.0])])
    assert torch.cat(targets).tolist() == [4, 5]
    # The mean of Gamma(a, 1) is a.
    shape = torch.full((20_000,), 3.0)
    assert internals.gamma_gradient(
        shape, torch.distributions.Gamma(shape, 1).sample()
    ).mean() == pytest.approx(1, abs=0.02)
    internals.weight_table(layer)["weight"] = torch.full((1, 1), 3.0)
    assert layer(torch.ones(1)) == 3


def test_tensordict_argparse_and_gymnasium():
    batch = internals.unchecked_tensordict({"a": torch.arange(2)}, torch.Size([2]))
    assert batch[1]["a"] == 1
    assert [option.dest for option in internals.options(argparse.ArgumentParser())] == ["help"]
    given = {
        "healthy_reward": 2,
        "forward_reward_weight": 3,
        "ctrl_cost_weight": 4,
        "terminate_when_unhealthy": False,
    }
    hopper = gymnasium.make("Hopper-v5", **given).unwrapped
    assert {name: internals.gymnasium_setting(hopper, name) for name in given} == given


def test_a_trainers_folder_and_signals(tmp_path):
    before, seen = signal.getsignal(signal.SIGTERM), []
    watch = LambdaCallback(on_train_start=lambda *_: seen.append(signal.getsignal(signal.SIGTERM)))
    fitted = trainer(callbacks=[watch], max_steps=1, limit_val_batches=0)
    internals.set_root_folder(fitted, str(tmp_path / "other"))
    internals.leave_signals_alone(fitted)
    fitted.fit(BoringModel())
    assert seen == [before] and fitted.default_root_dir == str(tmp_path / "other")


def test_the_compilers_failure_holds_its_cause():
    with pytest.raises(internals.compiler_failure()) as caught:
        torch.compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(1))
    assert isinstance(caught.value.inner_exception, ZeroDivisionError)


def test_kernels_can_be_watched():
    seen = []

    class Watching(internals.dispatch_mode()):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    x = torch.ones(1)
    with Watching():
        x.clone().double().neg_()
    assert tuple(seen[:2]) == internals.copying_operators()
    assert [internals.schema(each).is_mutable for each in seen] == [False, False, True]
    assert internals.pytree().tree_leaves(internals.pytree().tree_map_only(int, str, [{"a": 1}])) == ["1"]


def test_bare_kernels_have_no_autograd_and_no_autocast():
    weight = torch.ones(1, 1, requires_grad=True)
    with torch.autocast("cpu"), internals.bare_kernels():
        product = weight @ weight
    assert product.dtype == torch.float32 and not product.requires_grad


def test_lightnings_counters_and_hooks():
    calls, model = [], BoringModel()
    assert internals.attached_trainer(model) is None
    fitted = trainer(max_steps=3, limit_val_batches=0)
    fitted.fit(model)
    assert internals.attached_trainer(model) is fitted and internals.default_log_step(fitted) == 3
    internals.set_global_step(fitted, 7)
    for model.automatic_optimization in (True, False):
        assert fitted.global_step == 7
    fitted.callbacks.append(LambdaCallback(on_before_zero_grad=lambda *given: calls.append(given)))
    model.on_before_zero_grad = calls.append
    internals.call_callbacks(fitted, "on_before_zero_grad", 1)
    internals.call_module(fitted, "on_before_zero_grad", 2)
    assert calls == [(fitted, model, 1), 2]


def test_the_settings_of_lightnings_objects():
    by_steps, by_time = (
        ModelCheckpoint(every_n_train_steps=5),
        ModelCheckpoint(train_time_interval=datetime.timedelta(1)),
    )
    assert [
        (internals.saving_steps(each), internals.saves_by_time(each)) for each in (by_steps, by_time)
    ] == [(5, False), (0, True)]
    assert internals.has_communication_hook(DDPStrategy(ddp_comm_hook=print))
    assert not internals.has_communication_hook(DDPStrategy())
    assert "self._comm_hooks.append" in inspect.getsource(DistributedDataParallel.register_comm_hook)
    assert not internals.is_compiled_whole(model := BoringModel())
    assert internals.is_compiled_whole(from_compiled(torch.compile(model, backend="eager")))


def test_a_workers_results_reach_the_callers_method_and_no_other_module():
    (worker, _), (caller, _) = make("sac"), make("sac")
    worker._run.env_steps = 5
    parent = trainer(strategy="ddp_spawn", devices=2)
    parent.state.fn, launcher = lightning.pytorch.trainer.states.TrainerFn.FITTING, parent.strategy.launcher
    parent.strategy.connect(caller)
    sent, other = (
        launcher.get_extra_results(SimpleNamespace(lightning_module=each, callback_metrics={}))
        for each in (worker, BoringModel())
    )
    launcher.update_main_process_results(parent, sent)
    assert caller.env_steps == 5 and "lightmeta" not in other
