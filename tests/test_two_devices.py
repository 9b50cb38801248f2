from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from support import CASES, python

# One worker runs them all, because they share one training script.
pytestmark = pytest.mark.xdist_group("two-devices")
NEEDS_TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@pytest.fixture(
    scope="module",
    params=[
        "cpu quick",
        pytest.param("cpu thorough", marks=pytest.mark.slow),
        pytest.param("cuda thorough", marks=NEEDS_TWO_GPUS),
    ],
)
def ranks(request, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("two-devices")):
        python(Path(__file__).with_name("on_two_devices.py"), *request.param.split(), timeout=900)
        return [torch.load(f"rank-{rank}.pt", map_location="cpu") for rank in range(2)]


def test_ranks_collect_different_data_and_end_with_identical_weights(ranks):
    for name in [name for name in ranks[0] if name != "drift" and not name.endswith("resumed")]:
        first, second = (rank[name] for rank in ranks)
        assert_close(first["weights"], second["weights"], rtol=0, atol=0, msg=name)
        assert not torch.equal(first["actions"], second["actions"]), name
        assert first["own_steps"] + second["own_steps"] == first["env_steps"] == second["env_steps"], name
        assert first["test"] == second["test"], name


def test_a_resumed_run_equals_an_undisturbed_one(ranks):
    for case in CASES.keys() & ranks[0].keys():
        assert_close(
            ranks[1][f"{case} resumed"]["weights"], ranks[0][case]["weights"], rtol=0, atol=0, msg=case
        )


def test_the_documented_method_learns(ranks):
    assert ranks[0]["new method"]["test"]["return"] > -0.02


def test_an_update_can_be_captured_in_pieces(ranks):
    if "pearl recorded" not in ranks[0]:
        pytest.skip("real graphs ran in place of recorded ones")
    for case in [case for case in CASES if f"{case} recorded" in ranks[0]]:
        for rank in ranks:
            assert_close(rank[f"{case} recorded"]["weights"], rank[case]["weights"], atol=1e-4, rtol=1e-4)


def test_skipping_the_gradient_average_is_noticed(ranks):
    assert "drifted apart" in ranks[0]["drift"]
