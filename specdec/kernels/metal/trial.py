"""Tries our Metal kernels in a child process before their first use, since a kernel can hang."""

import functools
import re
import subprocess
import sys

import mlx.core as mx

SECONDS = 120
FIRST_UNTRUSTED = 17  # the M5's generation, on which another project's verify kernel hung
COMMAND = [sys.executable, "-m", "specdec.checks.metal"]


@functools.cache
def metal_fault() -> str | None:
    """Why they must not be used here, if there is a reason."""
    generation = re.match(r"applegpu_g(\d+)", str(mx.device_info().get("architecture")))
    if generation and int(generation[1]) >= FIRST_UNTRUSTED:
        return "they are off on the M5 and later"
    try:
        done = subprocess.run(COMMAND, capture_output=True, errors="replace", timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return f"their self-test took over {SECONDS} s"
    said = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    return f"their self-test failed ({said[-1][:200]})" if done.returncode else None
