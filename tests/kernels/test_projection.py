from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from specdec.errors import SpecdecError
from specdec.kernels import Matrix, select_kernels

FLOATS = [mx.bfloat16, mx.float16, mx.float32]
QUANTISED = [(bits, group) for bits in (4, 8) for group in (32, 64, 128)]
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def normal(*shape, seed=0):
    return mx.array(np.random.default_rng(seed).normal(size=shape), mx.float32)


def f64(x):
    return np.array(x.astype(mx.float32), np.float64)


def matrix(outputs, inputs, bits=0, group=0, dtype=mx.float32, seed=1, bias=None):
    weight = (normal(outputs, inputs, seed=seed) / inputs**0.5).astype(dtype)
    if not bits:
        return Matrix(weight, bias=bias)
    return Matrix(*mx.quantize(weight, group, bits), bits, group, bias=bias)


def weights_of(m):
    """MLX's affine layout, decoded in NumPy."""
    if not m.bits:
        return f64(m.weight)
    shifts = np.arange(0, 32, m.bits, dtype=np.uint32)
    codes = (np.array(m.weight)[..., None] >> shifts & 2**m.bits - 1).reshape(*m.scales.shape, -1)
    return (codes * f64(m.scales)[..., None] + f64(m.biases)[..., None]).reshape(len(codes), -1)


def rounded(x, m):
    """The activations as the native kernels round them for this matrix."""
    blocks = np.array(x).reshape(len(x), -1, min(m.group_size, 64))
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127 if m.bits == 4 else 32767)
    codes = np.rint(blocks.astype(np.float64) * (1 / scale))
    return (codes * scale).reshape(len(x), -1)


def rms_norm(x, gain, eps):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + eps) * gain


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("bits", "group"), QUANTISED)
def test_quantised_product_matches_numpy(native, bits, group, dtype):
    for rows, outputs, groups in [
        (1, 1, 1),
        (3, 37, 3),
        (7, 64, 2),
        (45, 19, 5),
        (1, 2101, 2),
        (2, 1301, 1),
    ]:
        m, x = matrix(outputs, groups * group, bits, group, dtype), normal(rows, groups * group)
        y = f64(native.projection([m])(x))
        np.testing.assert_allclose(y, rounded(x, m) @ weights_of(m).T, atol=2e-5)
        np.testing.assert_allclose(y, f64(x) @ weights_of(m).T, atol=0.04 if bits == 4 else 2e-4)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 33, 7), (6, 17, 131), (83, 48, 64), (1, 2101, 70)], ids=str
)
def test_dense_product_matches_numpy(kernels, dtype, shape):
    rows, outputs, inputs = shape
    m, x = matrix(outputs, inputs, dtype=dtype), normal(rows, inputs)
    np.testing.assert_allclose(f64(kernels.projection([m])(x)), f64(x) @ weights_of(m).T, atol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_overflow(native, bits, sign):
    ones = mx.ones((16, 2))
    m = Matrix(mx.full((16, 8 * bits), 0xFFFFFFFF, mx.uint32), ones, 0 * ones, bits, 128)
    y = native.projection([m])(mx.full((5, 256), float(sign)))
    np.testing.assert_allclose(f64(y), sign * 256 * (2**bits - 1), rtol=1e-6)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_8_bit_weights_meet_8_bit_activations_on_vnni_alone(native, group):
    m, x = matrix(37, 3 * group, 8, group), normal(11, 3 * group)
    project = native.projection([replace(m, byte_activations=True)])
    activations = rounded(x, replace(m, bits=4) if native.name == "avx512" else m)
    np.testing.assert_allclose(f64(project(x)), activations @ weights_of(m).T, atol=1e-4)
    assert mx.array_equal(project(x)[4:5], project(x[4:5]))


def test_a_row_of_zeros_gives_zeros(native):
    assert not native.projection([matrix(8, 64, 4, 64)])(mx.zeros((1, 64))).any()


@pytest.mark.parametrize("gate", [None, *ACTIVATIONS])
@pytest.mark.parametrize("mixed", [False, True], ids=["one format", "mixed formats"])
def test_norm_bias_gate_and_residual(kernels, gate, mixed):
    biases = [normal(21, seed=5), normal(21, seed=6)]
    parts = [matrix(21, 64, bias=biases[0]), matrix(21, 64, 8 * mixed, 32, seed=2, bias=biases[1])]
    x, gain, residual = 3 * normal(6, 64), normal(64, seed=3), normal(6, 21 if gate else 42, seed=4)
    y = kernels.projection(parts, kernels.norm(gain, 0.1), gate)(x, residual)

    normed = rms_norm(f64(x), f64(gain), 0.1)
    a, b = (normed @ weights_of(m).T + f64(m.bias) for m in parts)
    expected = ACTIVATIONS[gate](a) * b if gate else np.hstack([a, b])
    np.testing.assert_allclose(f64(y), expected + f64(residual), atol=1e-3 if mixed else 2e-5)


@pytest.mark.parametrize("size", [1, 7, 64, 101])
def test_rms_norm_and_gate_alone(kernels, size):
    x, other, gain = 30 * normal(3, size), normal(3, size, seed=1), normal(size, seed=2)
    y = kernels.rms_norm(x, kernels.norm(gain, 1e-3))
    np.testing.assert_allclose(f64(y), rms_norm(f64(x), f64(gain), 1e-3), rtol=1e-5)
    for name, function in ACTIVATIONS.items():
        expected = function(f64(x)) * f64(other)
        np.testing.assert_allclose(f64(kernels.gate(name, x, other)), expected, 1e-5, 1e-5)


@pytest.mark.parametrize(("bits", "group"), [(0, 0), *QUANTISED])
def test_lookup_returns_the_weights(kernels, bits, group):
    m, ids = matrix(35, 256, bits, group), [34, 0, 17, 17]
    rows = kernels.projection([m]).lookup(mx.array(ids))
    np.testing.assert_allclose(f64(rows), weights_of(m)[ids], atol=1e-7)


@pytest.mark.parametrize(("bits", "group"), [(0, 0), (4, 32), (4, 64), (8, 128)])
def test_a_row_is_bit_identical_at_any_row_and_thread_count(native, bits, group):
    parts = [matrix(1100, 384, bits, group, mx.bfloat16, seed) for seed in (1, 2)]
    x, norm = normal(90, 384), native.norm(normal(384, seed=3), 1e-5)
    alone = select_kernels(native.name, 1).projection(parts, norm, "silu")
    expected = np.vstack([alone(x[i : i + 1]) for i in range(len(x))])
    for threads in (1, 2, 5):
        projection = select_kernels(native.name, threads).projection(parts, norm, "silu")
        for rows in [*range(1, 18), 33, 41, 90]:
            np.testing.assert_array_equal(projection(x[:rows]), expected[:rows])


def test_strided_and_broadcast_inputs_are_read_correctly(native):
    m = matrix(9, 32)
    projection = native.projection([Matrix(mx.contiguous(m.weight.T).T)])
    for evaluated in (False, True):
        for x in (normal(32, 5).T, normal(5, 64)[:, ::2], mx.broadcast_to(normal(1, 32), (5, 32))):
            if evaluated:
                mx.eval(x)
            np.testing.assert_allclose(f64(projection(x)), f64(x) @ weights_of(m).T, atol=1e-5)


def test_wrong_shapes_and_types_are_refused(native):
    good = matrix(16, 64, 4, 32)
    projection = native.projection([good])
    for x in (normal(2, 32), normal(64), normal(0, 64), normal(2, 64).astype(mx.float16)):
        with pytest.raises(ValueError, match="float32 of shape"):
            projection(x)
    with pytest.raises(ValueError, match="residual"):
        projection(normal(2, 64), normal(3, 16))
    with pytest.raises(ValueError, match="scales"):
        native.projection([Matrix(good.weight, good.scales[:, :1], good.biases, 4, 32)])
    with pytest.raises(ValueError, match="share their inputs"):
        native.projection([good, matrix(16, 128, 4, 32)])
    with pytest.raises(ValueError, match="two matrices"):
        native.projection([good], gate="silu")
    with pytest.raises(ValueError, match="gain"):
        native.projection([good], native.norm(normal(63), 1e-5))
    with pytest.raises(SpecdecError, match="4-bit mxfp4"):
        native.projection([replace(good, mode="mxfp4")])


@pytest.mark.parametrize("token", [-1, 16])
def test_an_id_outside_the_table_raises_and_the_stream_survives(native, token):
    table = native.projection([matrix(16, 8)])
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        mx.eval(table.lookup(mx.array([token])))
    np.testing.assert_array_equal(table.lookup(mx.array([3]))[0], matrix(16, 8).weight[3])


def test_a_norm_with_a_residual_and_the_soft_cap(kernels):
    x, residual, gain = normal(3, 37), normal(3, 37, seed=1), normal(37, seed=2)
    y = kernels.rms_norm(x, kernels.norm(gain, 1e-3), residual, 0.3)
    expected = (f64(residual) + rms_norm(f64(x), f64(gain), 1e-3)) * 0.3
    np.testing.assert_allclose(f64(y), expected, atol=1e-6)
    logits = 60 * normal(2, 20_001)
    np.testing.assert_allclose(
        kernels.soft_cap(logits, 30), 30 * np.tanh(f64(logits) / 30), atol=2e-5
    )


@pytest.mark.parametrize("bits", [0, 8])
def test_each_row_goes_through_its_own_expert(kernels, bits):
    weights, bias, x, indices = (
        normal(4, 19, 64) / 8,
        normal(4, 19),
        normal(6, 64),
        [3, 0, 3, 1, 3, 0],
    )
    parts = (*mx.quantize(weights, 32, bits), bits, 32) if bits else (weights,)
    stacked = Matrix(*parts, bias=bias)
    expected = [
        weights_of(stacked.take(e)) @ f64(x[i]) + f64(bias[e]) for i, e in enumerate(indices)
    ]
    np.testing.assert_allclose(kernels.experts(stacked)(x, mx.array(indices)), expected, atol=2e-4)
