name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for two CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # The tests make namespaces, and the script installs Debian's packages.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run

  # Only a real ARM64 CPU can show a missing fence.
  chaos-on-arm64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo --preserve-env env "PATH=$PATH" make chaos ARGS="--seconds 120"
