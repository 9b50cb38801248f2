name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
          activate-environment: true
      - name: PyPI resolves no relative link, and shows the project's own
        run: |
          home="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          cp README.md pyproject.toml "$RUNNER_TEMP"
          sed -Ei "s#(!\[[^]]*\]\()docs/#\1$home/raw/$GITHUB_REF_NAME/docs/#g; s#\]\(docs/#]($home/blob/$GITHUB_REF_NAME/docs/#g" README.md
          printf '\n[project.urls]\nSource = "%s"\nDocumentation = "%s"\n' "$home" "$home/tree/$GITHUB_REF_NAME/docs" >> pyproject.toml
          uv build
          cp "$RUNNER_TEMP/README.md" "$RUNNER_TEMP/pyproject.toml" .
      - run: uvx twine check --strict dist/*
      - name: Install the built wheel
        run: uv pip install pip "$(echo dist/*.whl)[test]"
      - name: The tag, the version and the changelog agree
        run: |
          test "$(lightmeta --version)" = "lightmeta ${GITHUB_REF_NAME#v}"
          grep --fixed-strings --line-regexp "## ${GITHUB_REF_NAME#v}" CHANGELOG.md
      - name: Test the wheel, slow tests included
        run: |
          python -I -c "import lightmeta; assert 'site-packages' in lightmeta.__file__"
          pytest -n 2 -m "slow or not slow"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: [ci, build]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
