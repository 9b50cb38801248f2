import os
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)
# For the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
)


@pytest.fixture(autouse=True, scope="session")
def own_signing_key(tmp_path_factory):
    """Checkpoints are signed with a key of the tests', not with the developer's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="Every test must pass with any seed.")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Every test starts from one seed, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(request.config.getoption("seed"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
