name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  # torch's CPU build, for pip and for uv.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
  UV_TORCH_BACKEND: cpu

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        versions:
          - {python: "3.11", resolution: lowest-direct}
          - {python: "3.14", resolution: highest}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.versions.python }}
          activate-environment: true
      - run: uv pip install --resolution ${{ matrix.versions.resolution }} -r pyproject.toml --extra test -e .
      - run: pytest -n 2

  meta-world:
    # Apart, because Meta-World pins an older MuJoCo.
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          activate-environment: true
      - run: uv pip install -e ".[test,metaworld]"
      - run: pytest -n 2 tests/envs/test_meta_world.py tests/envs/test_bodies.py tests/envs/test_families.py tests/test_promises.py
