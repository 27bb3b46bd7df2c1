# Builds the release files, and runs each wheel on its own platform. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  wheel:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, flags: --zig --compatibility manylinux2014 }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, flags: --zig --compatibility manylinux2014 }
          - { name: macos-arm64, runner: macos-15 }
          - { name: macos-x86_64, runner: macos-15-intel }
          - { name: windows-x86_64, runner: windows-2025 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.x"
      - name: Build
        run: |
          rustup toolchain install stable --profile minimal
          python -m pip install 'pip>=25.1'
          python -m pip install --group dist
          maturin build --release --strip --out dist ${{ matrix.flags }}
        env:
          RUSTUP_TOOLCHAIN: stable
      - name: Install and run
        run: |
          python -m pip install --only-binary :all: dist/*.whl
          python scripts/check_installed.py
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.name }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - run: pipx run maturin sdist --out dist
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
