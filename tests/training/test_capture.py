import copy
import sys
import warnings
from collections import Counter

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close
from torchmetrics import SumMetric

from cuda_graphs import RecordingGraph, capture_on_cpu
from lightmeta import SAC, nn
from lightmeta.training import kernels, recording, updater
from lightmeta.training.capture import WARMUP_UPDATES, recorder_fault
from lightmeta.training.recording import Recording
from lightmeta.training.run_state import stores_of
from lightmeta.training.staleness import frozen_settings
from support import CASES, EACH_CASE, fit, make, same_weights, small_data

pytestmark = pytest.mark.filterwarnings("error:Updates run eagerly")


@pytest.fixture
def python_runs(monkeypatch):
    """How often each update's Python has run, for each set of the stores' sizes. The others were replays."""
    runs, run = Counter(), updater._run_and_stack

    def counting(update, device):
        stores = stores_of(update.__self__).values()
        sizes = [value for store in stores for name, value in vars(store).items() if name[0] != "_"]
        runs[update.__name__, *map(str, sizes)] += 1
        return run(update, device)

    monkeypatch.setattr(updater, "_run_and_stack", counting)
    return runs


@pytest.mark.parametrize("case", EACH_CASE)
def test_captured_updates_equal_eager_ones(case, monkeypatch, python_runs):
    """So an update never reads on the host, keeps its shapes, and sees new data, statistics and rates."""

    def trained(capture):
        python_runs.clear()
        # This case magnifies the rate's rounding, so it gets one that float32 holds exactly.
        exact = (
            {"learning_rate": 2**-10, "learning_rate_decay_steps": None} if case == "predictive-dqn" else {}
        )
        model, data = make(case, capture=capture, **exact)
        fit(model, data, 200)
        return model

    eager = trained(False)
    assert python_runs.total() == eager.updates
    recorded = trained(None)
    assert max(python_runs.values()) == WARMUP_UPDATES + 1 and recorded.updates - python_runs.total() > 10
    # Only the learning rate differs: a float32 tensor, in place of a float.
    assert_close(recorded.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
    capture_on_cpu(monkeypatch.setattr)
    monkeypatch.setattr(RecordingGraph, "replays", 0)
    graphed = trained(None)
    assert RecordingGraph.replays == graphed.updates - sum(
        min(n, WARMUP_UPDATES) for n in python_runs.values()
    )
    assert same_weights(graphed, recorded)


def test_a_recording_follows_its_inputs_and_reuses_dead_memory():
    x, total = torch.zeros(1000), torch.zeros(())
    with Recording() as recording:
        y = x
        for _ in range(50):
            y = (y + 1).relu()
        total.add_(y[::2].sum())
    (result,) = recording.finish(y)
    x.fill_(2)
    recording.replay()
    assert total == 500 * 50 + 500 * 52 and result.unique().tolist() == [52]
    assert {call.keywords["out"].data_ptr() for call in recording.calls[:100]} == {result.data_ptr()}


def test_a_replay_leaves_out_constants_and_unread_results_but_no_draw():
    x = torch.zeros(3)
    with Recording() as recording:
        x.exp().sum()
        torch.rand(5)
        y = x + torch.arange(3.0).square() * torch.ones_like(x)
    (result,) = recording.finish(y)
    x.fill_(1)
    torch.manual_seed(0)
    recording.replay()
    following = torch.rand(1)
    assert result.tolist() == [1, 2, 5] and len(recording.calls) == 2
    torch.manual_seed(0)
    assert following == torch.rand(6)[-1]


def framed(x):
    x = x.detach().requires_grad_()
    y = torch.nn.functional.pad(x, (-1, 2, 1, -2), value=3.0)
    return torch.autograd.grad((y[1:, ::2].square().sum() + x[2].exp().sum()) * y.sum(), x)[0]


def read_twice(x):
    y = x + 1
    return y * y.T + y.relu()


@pytest.mark.parametrize(
    "work",
    [
        framed,
        read_twice,
        lambda x: (y := x + 1) - y[:1],
        lambda x: (y := x + 1).T.contiguous() + y,
        lambda x: torch.zeros_like(x).add_(x).add_(torch.ones(4).mul_(2)),
        lambda x: torch.arange(4.0).add_(x[0]),
        lambda x: torch.mul(x, 2, out=torch.empty_like(x)).min(0).values,
        lambda x: (x + 1).sort().indices,
        lambda x: x.new_full((2,), 2**40 + 1, dtype=torch.long),
    ],
)
def test_replays_give_the_bits_of_the_work(work):
    x = torch.randn(4, 4)
    with Recording() as recording:
        y = work(x)
    (result,) = recording.finish(y)
    for _ in range(2):
        x.normal_()
        recording.replay()
        assert torch.equal(result, work(x))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1]),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
    ],
)
def test_a_recording_refuses_what_would_freeze_and_lets_the_work_finish(work):
    x = torch.ones(3)
    with Recording() as recording:
        work(x)
        x.add_(1)
    assert "cannot be captured" in recording.failure and x.tolist() == [2, 2, 2]


def test_a_callback_with_a_hook_inside_the_update_sees_every_update():
    class Watcher(lightning.Callback):
        calls = 0

        def on_after_backward(self, *_):
            self.calls += 1

    model, data = make("sac")
    fit(model, data, 120, callbacks=[watcher := Watcher()])
    assert watcher.calls == model.updates > 10


class Peeking(SAC):
    def critic_loss(self, batch):
        loss = super().critic_loss(batch)
        return loss if loss < 100 else loss / 2


class Counting(SAC):
    calls = 0

    def critic_loss(self, batch):
        self.calls += 1
        return super().critic_loss(batch) / self.calls


class Annealing(SAC):
    def critic_loss(self, batch):
        return super().critic_loss(batch) * (self.updates % 2)


class Drawing(SAC):
    def critic_loss(self, batch):
        return super().critic_loss(batch) * np.random.rand()


class PeekingLate(SAC):
    def update(self):
        metrics = super().update()
        return metrics if metrics["critic_loss"] < 100 else {}


class PeekingHalfway(SAC):
    def minimize(self, loss):
        self.manual_backward(total := sum(loss.values()))
        if total.isfinite():
            self.trainer.optimizers[0].step()
        self.zero_grad()


class Watched(SAC):
    def on_after_backward(self):
        self.log_temperature.grad.mul_(self.updates % 2)


def twelve_updates(kind, capture):
    lightning.seed_everything(0, verbose=False)
    data = small_data("Pendulum-v1", episode_steps=1)
    model = kind(data.spec, hidden_sizes=[8], batch_size=8, warmup_steps=0, capture=capture)
    return model, fit(model, data, None, max_steps=12).optimizers[0]


def assert_falls_back(kind, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, optimizer = twelve_updates(kind, True)
    (said,) = [str(each.message) for each in caught if "eagerly" in str(each.message)]
    assert reason in said and "\n" not in said
    assert {int(state["step"]) for state in optimizer.state.values()} == {12}
    assert_close(model.state_dict(), twelve_updates(kind, False)[0].state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("kind", "reason", "graphs"),
    [
        *(
            (kind, "_local_scalar_dense", graphs)
            for kind in (Peeking, PeekingHalfway, PeekingLate)
            for graphs in (False, True)
        ),
        (Annealing, "reads updates", False),
        (Annealing, "reads updates", True),
        (Counting, "Python value", False),
        (Drawing, "Python value", False),
        (Watched, "on_after_backward", False),
    ],
)
def test_a_capture_that_fails_says_so_once_and_changes_nothing(kind, reason, graphs, monkeypatch):
    if graphs:
        capture_on_cpu(monkeypatch.setattr)
    assert_falls_back(kind, reason)


def test_a_replay_that_breaks_off_is_taken_back(monkeypatch):
    assert recorder_fault() is None
    replay = Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda recording: [replay(recording), 1 / 0])
    assert_falls_back(SAC, "division by zero")


@pytest.mark.parametrize("fault", ["differs", "import"])
def test_a_recorder_that_does_not_suit_torch_is_not_used(fault, monkeypatch, request):
    recorder_fault.cache_clear()
    request.addfinalizer(recorder_fault.cache_clear)
    if fault == "import":
        monkeypatch.setitem(sys.modules, recording.__name__, None)
    else:
        monkeypatch.setattr(kernels, "_writing_to", lambda results, *_: results.zero_)
    assert_falls_back(SAC, "does not work with torch")


def test_dropped_graphs_are_released_before_a_capture(monkeypatch, python_runs):
    capture_on_cpu(monkeypatch.setattr)
    events, begin = [], RecordingGraph.capture_begin
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append(python_runs.total()))
    monkeypatch.setattr(
        RecordingGraph, "capture_begin", lambda graph, **_: events.append("begin") or begin(graph)
    )
    twelve_updates(SAC, None)
    assert events[-2:] == [WARMUP_UPDATES, "begin"]


def test_only_our_own_classes_are_captured_unasked():
    class OwnCritic(nn.QCritic):
        pass

    def captures(model):
        seen, data = [], small_data("toys:Constant")
        watch = LambdaCallback(on_train_batch_end=lambda *_: seen.append(model.captures_updates))
        fit(model, data, 1, callbacks=[watch])
        return seen[0]

    spec = small_data("toys:Constant").spec
    assert captures(SAC(spec)) and captures(Peeking(spec, capture=True))
    patched, hooked = SAC(spec), SAC(spec)
    patched.critic_loss = lambda batch: 0
    hooked.policy.network.register_forward_hook(print)
    for model in (patched, hooked, Peeking(spec), SAC(spec, critic=OwnCritic()), SAC(spec, capture=False)):
        assert not captures(model)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_equals_an_eager_update(case, precision):
    weights = []
    for capture in (False, True):
        model, data = make(case, capture=capture)
        fit(model, data, 120, accelerator="cuda", devices=1, precision=precision)
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert_close(*weights, atol=1e-4 if precision == "32-true" else 5e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_fp16_trains_on_a_gpu(case):
    model, data = make(case)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    fit(model, data, 400, accelerator="cuda", devices=1, precision="16-mixed")
    after = torch.nn.utils.parameters_to_vector(model.parameters())
    assert after.isfinite().all() and not torch.equal(after, before)


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer, model: setattr(model, "kl_weight", 50.0),
        lambda trainer, model: model.policy.requires_grad_(False),
        lambda trainer, model: trainer.optimizers[0].param_groups[1].update(lr=0.1),
    ],
)
def test_a_setting_that_a_callback_changes_reaches_the_captured_update(change):
    class Changer(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if model.updates > 10:
                change(trainer, model)

    weights = []
    for capture in (None, False):
        model, data = make("pearl", capture=capture, learning_rate_decay_steps=None)
        fit(model, data, 200, callbacks=[Changer()])
        weights.append(model.state_dict())
    assert_close(*weights, atol=1e-4, rtol=1e-4)


def shrink_weights(model, optimizer):
    for weight in model.policy.parameters():
        weight.data = 0.9 * weight.data


def reload_moments(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    for moments in state["state"].values():
        moments["exp_avg"].zero_()
    optimizer.load_state_dict(state)


def replace_replay(model, optimizer):
    model.replay = copy.deepcopy(model.replay)
    model.replay._rows.mul_(2)


CHANGES = {
    "weights": shrink_weights,
    "module": lambda model, _: setattr(model.policy, "network", copy.deepcopy(model.policy.network)),
    "moments": reload_moments,
    "store": replace_replay,
    "tuple": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.1, 0.5)),
    "none": lambda model, _: setattr(model, "max_grad_norm", None),
    "mode": lambda model, _: model.eval(),
    "hook": lambda model, _: model.policy.network.register_forward_hook(
        lambda *call: call[2] * model.updates
    ),
    "gradient hook": lambda model, _: model.log_temperature.register_hook(lambda g: g * (model.updates % 2)),
}


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("weights", "module", "hook")))
        for name in CHANGES
    ],
)
def test_whatever_a_callback_replaces_reaches_the_captured_update(change):
    class Changer(lightning.Callback):
        after = None

        def on_train_batch_end(self, trainer, model, *_):
            if model.updates > 6 and not self.after:
                CHANGES[change](model, trainer.optimizers[0])
                self.after = copy.deepcopy(model.policy.network.state_dict())

    weights = []
    for capture in (None, False):
        critic = nn.QCritic(dropout=0.5)
        model, data = make("sac", capture=capture, critic=critic, max_grad_norm=0.01, updates_per_step=0.5)
        fit(model, data, None, max_steps=24, callbacks=[changer := Changer()])
        weights.append(model.state_dict())
        learned = model.policy.network.state_dict()
        assert not any(torch.equal(learned[name], weight) for name, weight in changer.after.items())
    assert_close(*weights, atol=1e-5, rtol=1e-5)


class Store:
    def __init__(self):
        self.width, self._written, self._columns = 4, 0, {"reward": torch.zeros(4)}


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        (lambda model, store: model.register_buffer("scale", torch.ones(1)), True),
        (lambda model, store: model.sizes["hidden"].append(3), True),
        (lambda model, store: model.weights.fill(2), True),
        (lambda model, store: setattr(model, "limit", np.float32(1)), True),
        (lambda model, store: setattr(store, "width", 8), True),
        (lambda model, store: store._columns.update(reward=torch.zeros(4)), True),
        (lambda model, store: model.scale.add_(1), False),
        (lambda model, store: setattr(store, "_written", 9), False),
    ],
)
def test_a_capture_is_stale_unless_a_change_is_one_of_a_tensors_values(change, stale):
    model, store = torch.nn.Linear(1, 1), Store()
    model.register_buffer("scale", torch.ones(1))
    model.sizes, model.weights, model.limit = {"hidden": [2]}, np.ones(2), None
    before = frozen_settings(model, [store])
    change(model, store)
    assert (frozen_settings(model, [store]) != before) == stale


@pytest.mark.slow
def test_a_rate_that_a_callback_anneals_needs_no_new_capture(python_runs):
    def anneal(trainer, model, *_):
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    model, data = make("sac")
    fit(model, data, 100, callbacks=[lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=anneal)])
    assert python_runs.total() == WARMUP_UPDATES + 1 < model.updates


def test_a_setting_that_a_callback_changes_reaches_the_captured_agent():
    class Calm(lightning.Callback):
        def on_train_batch_start(self, trainer, model, trials, _):
            if len(trials):
                self.spread = trials["action"][:, 1:].std()
            model.exploration_noise = 0.0 if model.updates > 10 else 5.0

    model, data = make("tdm")
    fit(model, data, 200, callbacks=[calm := Calm()])
    assert calm.spread < 0.3


def test_a_replaced_metric_is_noticed():
    model = torch.nn.ModuleDict({"count": SumMetric()})
    before = frozen_settings(model)
    model["count"].update(1.0)
    assert frozen_settings(model) == before
    model["count"] = SumMetric()
    assert frozen_settings(model) != before
