name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    strategy:
      fail-fast: false
      matrix:
        part: [tensorflow, jax, torch, sanitizers, oldest, aarch64, windows]
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: |
          sudo apt-get update
          sudo apt-get install --yes llvm wine wine64 qemu-user g++-aarch64-linux-gnu
      - run: scripts/set-up
      - run: scripts/nightly ${{ matrix.part }}
