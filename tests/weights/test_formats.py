import functools
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from scipy.cluster.vq import kmeans2
from support.coded import CODED, decode, f64, trellis_block

from specdec import SpecdecError
from specdec.kernels import Matrix, select_kernels
from specdec.kernels.schedules import BANDS, Schedule, candidates
from specdec.weights import Converter
from specdec.weights.formats.trellis import levels, stock_search

MLP = "layers.0.mlp.up_proj"


def normal(*shape, seed=0):
    return mx.array(np.random.default_rng(seed).normal(size=shape), mx.float32)


def convert(name, weight):
    return Converter(name, 2, caches=False).convert(Matrix(weight), path=MLP)


@functools.cache
def coded(name, outputs=37, inputs=320, seed=1, dtype=mx.bfloat16):
    return convert(name, (normal(outputs, inputs, seed=seed) / inputs**0.5).astype(dtype))


def error(name, weight):
    return np.mean((decode(convert(name, weight)) - f64(weight)) ** 2)


@pytest.mark.parametrize("name", [*CODED, "lut4g8-unscaled"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_products_and_rows_match_the_definition(kernels, name, dtype):
    m = coded(name, dtype=dtype)
    project, weights = kernels.projection([m]), decode(m)
    exact = kernels.native or dtype == mx.float32
    rounds_to_bytes = kernels.native and m.mode == "affine"
    for rows in (1, 7, 45):
        x = normal(rows, 320)
        tolerance = 0.04 if rounds_to_bytes else 2e-4 if exact else 0.01
        np.testing.assert_allclose(f64(project(x)), f64(x) @ weights.T, atol=tolerance)
    rows = f64(project.lookup(mx.array([36, 0, 17])))
    np.testing.assert_allclose(rows, weights[[36, 0, 17]], atol=1e-6 if exact else 1e-3)


@pytest.mark.parametrize("bits", [2, 3, 5, 6])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_affine_sums_are_exact_even_at_their_largest(native, bits, group):
    """Activations of -127 to 127 need no rounding."""
    m = Matrix(*mx.quantize(normal(19, 384), group, bits), bits, group)
    x = np.random.default_rng(0).integers(-127, 128, (6, 384))
    x[:, ::32], x[0] = 127, -127
    for own in (m, replace(m, weight=mx.full(m.weight.shape, 2**32 - 1, mx.uint32))):
        found = native.projection([own])(mx.array(x, mx.float32))
        np.testing.assert_allclose(f64(found), x @ decode(own).T, rtol=1e-5, atol=0.02)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize("shape", [(700, 192), (3, 9, 96)])
def test_affine_weights_are_mlxs_own_to_the_bit(native_path, bits, dtype, shape):
    weight = normal(*shape) * mx.exp(3 * normal(*shape[:-1], 1, seed=1) - 4)
    rows = weight.reshape(-1, shape[-1])
    rows[0], rows[1], rows[2], rows[3] = 0, 0.5, 9 + normal(shape[-1]), mx.arange(shape[-1]) % 31
    weight = rows.reshape(shape).astype(dtype)
    found = convert(f"q{bits}", weight)
    for ours, theirs in zip(found.arrays, mx.quantize(weight, found.group_size, bits), strict=True):
        assert ours.dtype == theirs.dtype
        assert mx.array_equal(ours, theirs)


def test_a_palettes_sums_cannot_overflow(native):
    m = coded("lut4")
    m = replace(m, table=mx.full(m.table.shape, -1023, mx.int16))
    found = native.projection([m])(mx.ones((1, 320)))
    np.testing.assert_allclose(f64(found)[0], decode(m).sum(axis=1), rtol=1e-5)
    with pytest.raises(ValueError, match="within 1023"):
        native.projection([replace(m, table=m.table - 1)])


@pytest.mark.parametrize("name", CODED)
def test_a_row_is_bit_identical_at_any_row_and_thread_count(native, name):
    x, parts = normal(43, 320), [coded(name, 36), coded(name, 36, seed=2)]
    norm = native.norm(1 + normal(320) / 9, 1e-5)
    single = select_kernels(native.name, 1).projection(parts, norm, "silu")
    expected = np.vstack([single(x[i : i + 1]) for i in range(43)])
    project = native.projection(parts, norm, "silu")
    for rows in (2, 3, 5, 6, 8, 9, 17, 43):
        np.testing.assert_array_equal(project(x[:rows]), expected[:rows])

    normed = f64(x) / np.sqrt((f64(x) ** 2).mean(axis=1, keepdims=True)) * f64(norm.gain)
    gates, ups = (normed @ decode(part).T for part in parts)
    np.testing.assert_allclose(expected, gates / (1 + np.exp(-gates)) * ups, atol=0.15)


@pytest.mark.parametrize("name", ["q4", "q8", "q3", "bf16"])
def test_no_schedule_changes_a_bit(native, name):
    kernels, x = select_kernels(native.name, 3), normal(40, 128)
    project = kernels.projection([coded(name, 1601, 128)])
    expected, module = np.array(project(x)), kernels.module
    for shape in [s for s in module.loaded_shapes(kernels.backend) if s.startswith("1601x")]:
        for rows in BANDS:
            default = Schedule(*module.default_schedule(rows))
            tried = candidates(default, shape, rows, kernels.backend.tile_rows)
            for schedule in [*tried, Schedule(True, 1, 3, 0), default]:
                module.set_schedule(kernels.backend, shape, rows, *schedule)
                np.testing.assert_array_equal(project(x[:rows]), expected[:rows])
        with pytest.raises(ValueError, match="1 to 4 streams"):
            module.set_schedule(kernels.backend, shape, 1, False, 1, 5, 0)
    assert shape


@pytest.mark.parametrize("rows", [slice(0, 16), slice(16, 37), slice(5, 20)], ids=str)
@pytest.mark.parametrize("name", ["q4", "lut4", "trellis4"])
def test_a_slice_holds_the_same_rows(name, rows):
    m = coded(name, dtype=mx.float32)
    np.testing.assert_allclose(m.take(rows).dense(), m.dense()[rows], atol=1e-5)


def test_palettes_of_odd_lengths_are_not_stacked(native):
    parts, x = [coded("lut6", 6), coded("lut6", 6, seed=2)], normal(2, 320)
    expected = f64(x) @ np.vstack(list(map(decode, parts))).T
    np.testing.assert_allclose(f64(native.projection(parts)(x)), expected, atol=2e-4)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_trellis_comes_near_shannons_bound(bits):
    """On Gaussian weights. The best scalar code is about 2 to 2.5 times the bound."""
    assert 1 < error(f"trellis{bits}", normal(32, 256)) * 4**bits < 1.65


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_both_encoders_find_a_path_that_is_there(native, bits):
    words = np.random.default_rng(0).integers(0, 2**32, (19, 2 * bits), dtype=np.uint32)
    path = mx.array([trellis_block(block, bits) for block in words], mx.float32)
    np.testing.assert_array_equal(native.encode("trellis", bits, path), words)
    np.testing.assert_array_equal(stock_search(path[:2], bits), words[:2])


def test_the_two_encoders_agree(native):
    x = normal(3, 64) * float(levels().std())
    np.testing.assert_array_equal(native.encode("trellis", 3, x), stock_search(x, 3))


def test_the_rotation_tames_an_outlier():
    weight = normal(16, 128).at[:, ::64].add(9.0)
    assert error("trellis3", weight) < 0.4 * error("q3", weight)


@pytest.mark.parametrize("bits", [4, 6])
def test_a_palette_is_as_good_as_scipys_k_means(bits):
    weight = normal(4, 2048)
    values = f64(weight).ravel()
    centres, labels = kmeans2(values, 2**bits, iter=50, minit="++", rng=0)
    assert error(f"lut{bits}-unscaled", weight) < 1.1 * np.mean((centres[labels] - values) ** 2)


def test_a_palette_keeps_a_lone_huge_weight():
    weight = normal(32, 960)
    weight[3, 5], weight[20, 700] = 60, -25
    found = decode(convert("lut4", weight))
    assert (found[3, 5], found[20, 700]) == pytest.approx((60, -25), rel=0.05)


def test_a_channels_own_scale_helps_the_small_ones():
    weight = normal(32, 256) * mx.array([[0.02], [1.0]] * 16)
    scaled, unscaled = (
        decode(convert(name, weight)) - f64(weight) for name in ("lut4", "lut4-unscaled")
    )
    assert np.mean(scaled[::2] ** 2) < 0.1 * np.mean(unscaled[::2] ** 2)


@pytest.mark.parametrize("name", ["int8", "lut4", "lut6", "trellis3"])
def test_zero_rows_stay_zero_and_odd_widths_stay_affine(name):
    weight = normal(9, 64) * (mx.arange(9)[:, None] % 8 > 3)
    assert not decode(convert(name, weight))[[0, 1, 2, 3, 8]].any()
    assert not decode(convert(name, 0 * weight)).any()
    assert convert(name, normal(4, 96)).mode == "affine"


@pytest.mark.parametrize(
    ("name", "nominal"),
    [("q3", 3.5), ("q6", 6.5), ("int8", 8), ("lut4", 4), ("lut6", 6.27), ("trellis3", 3)],
)
def test_resident_weights_are_near_their_nominal_size(native, name, nominal):
    assert 8 * native.projection([coded(name, 32, 960)]).nbytes / (32 * 960) == pytest.approx(
        nominal, rel=0.03
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [("lut5", "Choose one of"), ("lut4g6", "multiple of 4"), ("q4+q8", "Write q4\\+down_proj:q8")],
)
def test_bad_names(name, cause):
    with pytest.raises(SpecdecError, match=cause):
        Converter(name)
