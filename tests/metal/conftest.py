import sys

import mlx.core as mx
import pytest
from metal.emulator import emulated_kernel

from specdec.kernels import available_kernels, select
from specdec.kernels.metal import kernels


@pytest.fixture
def emulator(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    monkeypatch.setattr(mx.fast, "metal_kernel", emulated_kernel)
    kernels._kernel.cache_clear()
    yield
    kernels._kernel.cache_clear()


@pytest.fixture
def metal(request, monkeypatch):
    """The GPU if the tests run on one, and otherwise the emulator."""
    if "metal" not in available_kernels():
        request.getfixturevalue("emulator")
        monkeypatch.setattr(select, "available_kernels", lambda: [*available_kernels(), "metal"])
    monkeypatch.setattr(select, "metal_fault", lambda: None)
