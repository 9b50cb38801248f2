import lightning
import pytest
import torch
from torch.testing import assert_close

from cuda_graphs import RecordingGraph, capture_on_cpu
from lightmeta import SAC, nn
from lightmeta.training.recording import Recording
from support import CASES, EACH_CASE, fit, make, same_weights, small_data


@pytest.mark.parametrize("case", EACH_CASE)
def test_captured_updates_equal_eager_ones(case, monkeypatch):
    """So an update never reads on the host, keeps its shapes, and sees new data, statistics and rates."""

    def trained(capture):
        model, data = make(case, capture=capture)
        fit(model, data, 200)
        return model

    eager, replays, replay = trained(False), [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda recording: replays.append(replay(recording)))
    recorded = trained(None)
    assert len(replays) >= recorded.updates - 8 > 10
    # Only the learning rate differs: a float32 tensor, in place of a float.
    assert_close(recorded.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
    capture_on_cpu(monkeypatch.setattr)
    monkeypatch.setattr(RecordingGraph, "replays", 0)
    graphed = trained(None)
    assert RecordingGraph.replays >= graphed.updates - 6
    assert same_weights(graphed, recorded)


def test_a_recording_follows_its_inputs_and_reuses_dead_memory():
    x, total = torch.zeros(1000), torch.zeros(())
    with Recording() as recording:
        y = x
        for _ in range(50):
            y = (y + 1).relu()
        total.add_(y[::2].sum())
    x.fill_(2)
    recording.replay()
    assert total == 500 * 50 + 500 * 52 and recording.twin(y).unique().tolist() == [52]
    assert len(recording._spare[4000]) == 2


@pytest.mark.parametrize(
    "work", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: torch.tensor([1])]
)
def test_a_recording_refuses_what_would_freeze(work):
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="cannot be captured"), Recording():
        work(x)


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


def test_a_read_on_the_host_is_caught():
    data = small_data("toys:Constant")
    with pytest.raises(RuntimeError, match="cannot be captured") as caught:
        fit(Peeking(data.spec, warmup_steps=0, capture=True), data, 20)
    assert "capture=False" in caught.value.__notes__[0]


def test_only_our_own_classes_are_captured_unasked():
    class OwnCritic(nn.QCritic):
        pass

    spec = small_data("toys:Constant").spec
    assert SAC(spec).allows_capture and Peeking(spec, capture=True).allows_capture
    patched, hooked = SAC(spec), SAC(spec)
    patched.critic_loss = lambda batch: 0
    hooked.policy.network.register_forward_hook(print)
    for model in (patched, hooked, Peeking(spec), SAC(spec, critic=OwnCritic()), SAC(spec, capture=False)):
        assert not model.allows_capture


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


def test_a_setting_that_a_callback_changes_reaches_the_captured_agent():
    class Calm(lightning.Callback):
        def on_train_batch_start(self, trainer, model, trials, _):
            if len(trials):
                self.spread = trials["action"][:, 1:].std()
            model.exploration_noise = 0.0 if model.updates > 10 else 5.0

    model, data = make("tdm")
    fit(model, data, 200, callbacks=[calm := Calm()])
    assert calm.spread < 0.3
