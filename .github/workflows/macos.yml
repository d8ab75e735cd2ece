# Correctness on Metal. The runner's GPU is virtual, so its timings say nothing of a real Mac.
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
