name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all-backends:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  systems:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        backend: [tensorflow, jax, torch]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    env:
      KERAS_BACKEND: ${{ matrix.backend }}
      COMMAND: .venv/${{ matrix.system == 'windows-latest' && 'Scripts' || 'bin' }}/keras-fusednorm
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python scripts/test
      - name: A short benchmark
        run: '"$COMMAND" bench --suite everyday --peers stock --rounds 2 --json benchmark.json'
      - uses: actions/upload-artifact@v4
        with:
          name: benchmark-${{ matrix.system }}-${{ matrix.backend }}
          path: benchmark.json
