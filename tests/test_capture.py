import pytest
import torch
from torch.testing import assert_close

from lightmeta import SAC, nn
from recording import RecordingGraph, capture_on_cpu
from support import CASES, fit, make, small_data


@pytest.mark.parametrize("case", CASES)
def test_a_recorded_update_equals_an_eager_one(case, monkeypatch):
    """So an update never reads on the host, keeps its shapes, and sees new data, statistics and rates."""
    eager, data = make(case)
    fit(eager, data, 200)
    capture_on_cpu(monkeypatch.setattr)
    monkeypatch.setattr(RecordingGraph, "replays", 0)
    captured, data = make(case)
    fit(captured, data, 200)
    assert RecordingGraph.replays >= captured.updates - 6 > 10
    assert_close(captured.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)


class Peeking(SAC):
    def critic_loss(self, batch):
        loss = super().critic_loss(batch)
        return loss if loss < 100 else loss / 2


def test_a_read_on_the_host_is_caught(monkeypatch):
    capture_on_cpu(monkeypatch.setattr)
    data = small_data("toys:Constant")
    with pytest.raises(RuntimeError, match="cannot be captured") as caught:
        fit(Peeking(data.spec, warmup_steps=0, capture=True), data, 20)
    assert "capture=False" in caught.value.__notes__[0]


def test_only_our_own_classes_are_captured_unasked():
    class OwnCritic(nn.QCritic):
        pass

    spec = small_data("toys:Constant").spec
    assert SAC(spec).allows_capture and Peeking(spec, capture=True).allows_capture
    for model in (Peeking(spec), SAC(spec, critic=OwnCritic()), SAC(spec, capture=False)):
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
