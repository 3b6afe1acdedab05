name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.sessions }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        sessions:
          - lint types manual integration 'slow(integration)'
          - python-3.11
          - python-3.12
          - python-3.13
          - python-3.14
          - lowest
          - wheels
          - sdists
          - ecosystem
          - trainers
          - triton
          - ray
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: | # the last is the default
            3.14
            3.13
            3.12
            3.11
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false # torch takes gigabytes
      - name: Let scripts/loopback-only make a network namespace
        if: matrix.sessions == 'ray'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      # Not `uv run`, which would first install every package and a second torch.
      - run: uvx nox -s ${{ matrix.sessions }}

  arm64:
    runs-on: ubuntu-24.04
    container: debian:12 # Ubuntu keeps its ARM64 packages in another archive
    timeout-minutes: 30
    steps:
      - run: apt-get update -qq && apt-get install -y -qq ca-certificates git python3
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - run: uvx nox -s arm64
