import json
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import lightmeta
from support import CASES, TESTS, python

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
        python(TESTS / "on_two_devices.py", *request.param.split(), timeout=900)
        return [torch.load(f"rank-{rank}.pt", map_location="cpu") for rank in range(2)]


def test_ranks_collect_different_data_and_end_with_identical_weights(ranks):
    for name in [name for name in ranks[0] if name != "drift" and not name.endswith("resumed")]:
        first, second = (rank[name] for rank in ranks)
        assert_close(first["weights"], second["weights"], rtol=0, atol=0, msg=name)
        assert not torch.equal(first["actions"], second["actions"]), name
        assert first["own_steps"] + second["own_steps"] == first["env_steps"] == second["env_steps"], name
        assert first["test"] == second["test"], name


def test_a_resumed_run_equals_an_undisturbed_one(ranks):
    for case in {*CASES, "overlap"} & ranks[0].keys():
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


def test_on_after_backward_sees_the_averaged_gradients(ranks):
    assert_close(*(rank["watched"]["gradients"] for rank in ranks), rtol=0, atol=0)


def test_a_capture_that_fails_on_one_rank_is_reported_once(ranks):
    assert [rank["failed on one rank"]["said"] for rank in ranks] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_the_caller_gets_the_workers_counters_and_scores(strategy):
    python(TESTS / "on_workers.py", strategy)
    caller = json.loads(Path("caller.json").read_text())
    assert caller["env_steps"] >= 60 and caller["updates"] == caller["global_step"] >= 6
    assert caller["splits"] == ["val", "test"] and caller["return"] == pytest.approx(caller["reported"])
    assert lightmeta.load("agent.ckpt")
