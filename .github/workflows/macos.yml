# Correctness on Metal and Core ML. The runner's GPU is virtual, so its timings mean nothing.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15
    timeout-minutes: 60 # a kernel can hang
    env:
      MLX_ENABLE_TF32: "0"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Set up, starting from the image's own Python
        run: make setup
      - name: Require the GPU
        run: .venv/bin/python -c "import mlx.core as mx; assert mx.default_device() == mx.gpu"
      - name: Test on the CPU
        run: make test
      - name: Test on the GPU
        if: ${{ !cancelled() }}
        run: make test ARGS="--device gpu"
      - name: Check a real model, the exact mode and our Metal kernels
        if: ${{ !cancelled() }}
        run: |
          .venv/bin/specdec check target=smollm2-360m output_dir=check
          cat check/check.md >> "$GITHUB_STEP_SUMMARY"
          grep -q "Our Metal kernels: passed" check/check.md
          grep -q "target.exact=true: 3 of 3" check/check.md

  # The runner has no Neural Engine, so Core ML runs the package on the CPU.
  coreml:
    runs-on: macos-15
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        weights: [stored, lut6]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Set up
        run: make setup
      - name: Export a real model
        run: >-
          .venv/bin/specdec export export.format=coreml target=smollm2-135m
          target.weights=${{ matrix.weights }} output_dir=package
      - name: Check Core ML against plain decoding and the evaluator
        run: |
          .venv/bin/specdec check target.path=package drafter=synthetic output_dir=check
          cat check/check.md >> "$GITHUB_STEP_SUMMARY"
          grep -q "run by Core ML" check/check.md
          grep -q "of the evaluator's" check/check.md
