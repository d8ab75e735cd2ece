import subprocess
import sys
import time

import mlx.core as mx
import pytest

from specdec.errors import SpecdecError
from specdec.kernels import Matrix, available_kernels, select_kernels


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_linux_has_the_extension_and_prefers_it(pytestconfig):
    if available_kernels()[0] == "stock" and not pytestconfig.getoption("require_native"):
        pytest.skip("a Mac and a CUDA install have no extension")
    assert "portable" in available_kernels()
    assert select_kernels().name == available_kernels()[0] != "stock"


def test_bad_choices_are_named():
    with pytest.raises(SpecdecError, match=r"no 'avx9' kernels.*stock"):
        select_kernels("avx9")
    with pytest.raises(SpecdecError, match="threads"):
        select_kernels(threads=0)


def test_the_thread_count_follows_cpu_affinity(native_path):
    done = run_python(
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "from specdec.kernels import select_kernels; print(select_kernels().threads)"
    )
    assert done.stdout == "1\n"


def test_idle_workers_sleep(native_path):
    projection = select_kernels(native_path, threads=4).projection([Matrix(mx.ones((4096, 256)))])
    mx.eval(projection(mx.ones((1, 256))))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.1  # one spinning thread would use 0.5


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("sys.modules['specdec.kernels._native'] = None", "built on Linux only"),
        ("mx.__version__ = '0.1'", "built for MLX"),
    ],
)
def test_without_the_extension_stock_runs_and_says_so_once(native_path, llama, sabotage, reason):
    done = run_python(
        f"import sys, mlx.core as mx; {sabotage}\n"
        "import specdec\n"
        f"targets = [specdec.load_target({str(llama)!r}) for _ in range(2)]\n"
        "result = specdec.generate(targets[0], 'hi', max_tokens=3, end_tokens=[])\n"
        "print(targets[1].kernels.name, len(result.tokens))"
    )
    assert done.stdout == "stock 3\n"
    assert done.stderr.count("Running on stock MLX") == 1
    assert reason in done.stderr
