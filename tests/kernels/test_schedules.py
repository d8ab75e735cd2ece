import json

import mlx.core as mx
import pytest

from specdec.kernels import Matrix
from specdec.kernels.native import NativeKernels
from specdec.kernels.schedules import apply_cached, tune_schedules

SHAPE = "64x128 affine4"


class Clocked:
    """The extension, with a made-up clock on the schedule that was last set."""

    def __init__(self, module, seconds):
        self.module, self.seconds, self.set = module, seconds, {}

    def __getattr__(self, name):
        return getattr(self.module, name)

    def set_schedule(self, backend, shape, rows, *schedule):
        self.module.set_schedule(backend, shape, rows, *schedule)
        self.set[rows] = list(schedule)

    def time_shape(self, backend, shape, rows, most_bytes):
        assert self.module.time_shape(backend, shape, rows, most_bytes) > 0
        return self.seconds(*self.set.get(rows, self.module.default_schedule(rows)))


@pytest.mark.parametrize(("gain", "streams"), [(0.01, 4), (0.1, 2)])
def test_a_clear_gain_is_taken_and_cached(native_path, tmp_path, caplog, gain, streams):
    def clocked():
        kernels = NativeKernels(native_path, 2)
        kernels.module = Clocked(kernels.module, lambda staged, tile, s, ahead: 1 - gain * (s == 2))
        return kernels

    kernels = clocked()
    loaded = kernels.projection([Matrix(*mx.quantize(mx.ones((64, 128)), 64, 4), 4, 64)])
    tune_schedules(kernels, afresh=True)
    assert kernels.module.set[1][2] == streams
    assert list(apply_cached(later := clocked())) == [SHAPE]
    assert later.module.set == kernels.module.set

    (file,) = (tmp_path / "cache").rglob("*.json")
    file.write_text(json.dumps({SHAPE: {"1": [False, 0, 9, 0]}}))
    assert apply_cached(later) == {}
    assert "is damaged" in caplog.text
    del loaded
    assert kernels.module.loaded_shapes(kernels.backend) == []
