name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.versions }} versions
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { versions: oldest, python: "3.11", tests: test-oldest }
          - { versions: newest, python: "3.13", tests: test }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make lint docs check-wheel
      - run: make ${{ matrix.tests }}

  benchmarks:
    name: compiled for an H100, and benchmarks at a tiny size
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-h100
      - run: make bench bench-h100 ARGS=--tiny
