name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [csrc/**, setup.py, pyproject.toml, scripts/build-wheels]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes llvm
      - run: scripts/build-wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist

  try:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-latest, platform: manylinux_2_28_x86_64 }
          - { system: ubuntu-24.04-arm, platform: manylinux_2_28_aarch64 }
          - { system: windows-latest, platform: win_amd64 }
          - { system: macos-latest, platform: macosx_12_0_arm64 }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: dist
      - run: scripts/check-wheel dist/*-${{ matrix.platform }}.whl
        shell: bash
