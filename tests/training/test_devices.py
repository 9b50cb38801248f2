"""The path that a GPU takes, as far as a machine without one can follow it."""

import json
import math
from contextlib import chdir, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightmeta.nn.memory.gru import run_gru
from lightmeta.training.randomness import separate_streams
from support import CASES, TESTS, python

# One worker runs them all, because they share one script.
pytestmark = pytest.mark.xdist_group("stand-in")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("stand-in")):
        python(TESTS / "on_stand_in.py")
        return json.loads(Path("results.json").read_text())


def figures(result):
    assert isinstance(result, dict), result
    return result


@pytest.mark.parametrize("case", CASES)
def test_every_method_fits_resumes_and_tests_on_a_second_device(case, results):
    result = figures(results[case])
    assert result["updates"] > 2 and result["scores"] and all(map(math.isfinite, result["scores"]))


@pytest.mark.parametrize("fault", ["loss", "index", "total", "numpy"])
def test_the_stand_in_catches_a_mixed_tensor(fault, results):
    assert "WrongDeviceError" in results[f"mixed {fault}"]


@pytest.mark.parametrize("case", ["sac", "varibad"])
def test_stores_follow_a_method_from_device_to_device(case, results):
    result = figures(results[f"moved {case}"])
    assert result["updates"] == 8 and result["held"][-1] == result["env_steps"] > result["held"][0]


@pytest.mark.parametrize(
    ("env", "on_host", "overlaps"),
    [("Pendulum-v1", True, True), ("toys:Wide", True, False), ("PointRobot", False, False)],
)
def test_a_gymnasium_env_is_played_on_the_cpu_and_copied_only_if_it_is_known(env, on_host, overlaps, results):
    found = figures(results[f"placed {env}"])
    assert (found["on_host"], found["overlaps"]) == (on_host, overlaps) and found["env_steps"] >= 64


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_separate_streams_seed_only_the_gpu_that_they_restore(device, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext(calls.append(str(device))))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.zeros(1))
    for name in ("manual_seed", "manual_seed_all", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: calls.append(name))
    with separate_streams(1, torch.device(device)):
        pass
    assert calls == ([] if device == "cpu" else ["cuda:1", "manual_seed", "set_rng_state"])


def test_cudnn_runs_a_gru_in_full_precision():
    settings = torch.backends.cudnn.rnn
    before, inputs = settings.fp32_precision, SimpleNamespace(is_cuda=True, device=torch.device("cpu"))
    assert run_gru(lambda *_: [settings.fp32_precision], inputs, torch.zeros(1, 1)) == "ieee"
    assert settings.fp32_precision == before == "tf32"
