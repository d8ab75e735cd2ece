"""The emulator must catch the faults that a GPU would hide, or show only now and then."""

import signal
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from metal.emulator import KernelFault, emulated_kernel

SUM = """
threadgroup float parts[2];
const uint i = thread_position_in_grid.x;
/* early */
const float part = simd_sum(x[i]);
if (thread_index_in_simdgroup == 0) parts[simdgroup_index_in_threadgroup] = part;
/* late */
threadgroup_barrier(mem_flags::mem_threadgroup);
out[i] = parts[0] + parts[1];
"""
pytestmark = pytest.mark.usefixtures("emulator")


def total(source):
    kernel = emulated_kernel("total", ["x"], ["out"], source)
    shape = {"output_shapes": [(64,)], "output_dtypes": [mx.float32], "template": [("N", 1)]}
    return kernel(inputs=[mx.arange(64.0)], grid=(64, 1, 1), threadgroup=(64, 1, 1), **shape)[0]


def test_a_sound_kernel_runs():
    assert total(SUM).tolist() == [2016] * 64


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("threadgroup_barrier(mem_flags::mem_threadgroup);", "", "order of the SIMD groups"),
        ("/* early */", "if (i == 40) return;", "SIMD call"),
        ("/* early */", "if (i % 2) simd_sum(1.0);", "SIMD call"),
        ("/* late */", "if (i >= 32) return;", "barrier"),
    ],
)
def test_planted_faults_are_caught(old, new, fault):
    with pytest.raises(KernelFault, match=fault):
        total(SUM.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"), [("out[i] =", "if (i) out[i] ="), ("== 0) parts", "== 99) parts")]
)
def test_memory_that_is_never_written_shows_as_nan(old, new):
    assert mx.isnan(total(SUM.replace(old, new))[0])


@pytest.mark.slow
@pytest.mark.parametrize("index", ["i + 1", "int(i) - 1"])
def test_a_read_out_of_bounds_hits_a_guard_page(index):
    code = f"from metal.test_emulator import *; total(SUM.replace('x[i]', 'x[{index}]'))"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert done.returncode == -signal.SIGSEGV
