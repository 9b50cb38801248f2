import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from documented import blocks
from support import TESTS, python

ROOT = TESTS.parent


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_trains_from_an_empty_folder(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        (requirement,) = Path("dist").iterdir()
    python("-m", "pip", "install", "--no-deps", "--target", "site", requirement)
    assert Path("site/lightmeta/py.typed").exists()

    (tmp_path / "empty").mkdir()
    installed = {"cwd": "empty", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "check": True}
    where = "import lightmeta.catalog as c; print(c.shipped_configs()['pearl.yaml'])"
    found = subprocess.run([sys.executable, "-c", where], capture_output=True, text=True, **installed).stdout
    assert Path(found.strip()).is_relative_to(tmp_path / "site")
    _, *arguments = shlex.split(blocks("../README.md", "console")[1])
    command = [tmp_path / "site/bin/lightmeta", *arguments, "--total_steps=2000"]
    assert "the baseline" in subprocess.run(command, capture_output=True, text=True, **installed).stdout
    subprocess.run([tmp_path / "site/bin/lightmeta", "report", "runs"], **installed)
    assert "1 of 1" in Path("empty/report.html").read_text(encoding="utf-8")
