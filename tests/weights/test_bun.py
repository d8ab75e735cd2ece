import mlx.core as mx
import numpy as np
import pytest
from support.coded import decode_bun, f64, trellis_block, trellis_states

from specdec.weights.formats.bun import from_stored
from specdec.weights.formats.trellis import read_states

# From mlx-bun's own decoder, by bits: the states of some weights, their levels, the first weight
# and the sum of all the levels.
PLACES = [0, 1, 2, 255, 256]
WORKED = {
    2: ([1735, 2846, 3192, 2481, 775], [322, 254, -63, 177, -91], 1.089306, -562),
    3: ([3470, 3189, 938, 2481, 589], [63, 9, -94, 177, 40], 0.213125, 582),
    4: ([2844, 454, 3182, 2481, 3352], [-123, -34, -163, 177, -249], -0.416101, -2057),
}


@pytest.mark.parametrize("bits", WORKED)
def test_the_worked_values(kernels, bits):
    states, levels, first, total = WORKED[bits]
    words = (2654435761 * np.arange(1, 16 * bits + 1)).astype(np.uint32)
    m = from_stored(mx.array(words[None]), mx.array([0.5]), bits, 1)
    assert read_states(m).flatten()[mx.array(PLACES)].tolist() == states
    assert trellis_states(words[: 8 * bits], bits)[:3] == states[:3]
    assert trellis_block(words[: 8 * bits], bits)[:3] == levels[:3]
    np.testing.assert_array_equal(m.dense(), decode_bun(words[None], np.array([0.5]), bits, 1))
    assert round(m.dense()[0, 0].item(), 6) == first

    found = np.rint(f64(kernels.projection([m]).lookup(mx.array([0])))[0] * 2 * 147.800537109375)
    assert (found[PLACES].tolist(), found.sum()) == (levels, total)


@pytest.mark.parametrize(
    ("bits", "axis", "shape"),
    [(bits, axis, (128, 16 * bits)) for bits in WORKED for axis in (0, 1)] + [(3, 0, (2, 128, 48))],
    ids=str,
)
def test_products_match_the_definition_whatever_shares_the_pass(kernels, bits, axis, shape):
    random = np.random.default_rng(bits)
    words = random.integers(0, 2**32, shape, np.uint32)
    scales = random.uniform(0.02, 0.06, 128).astype(np.float16)
    weights = decode_bun(words, scales, bits, axis)
    stored = mx.array(scales) if kernels.native else mx.array(scales, mx.float32)
    project = kernels.projection([from_stored(mx.array(words), stored, bits, axis)])
    x = mx.array(random.normal(size=(13, weights.shape[1])), mx.float32)
    np.testing.assert_allclose(project(x), f64(x) @ weights.T, atol=2e-4)
    np.testing.assert_allclose(project.lookup(mx.array([127, 0])), weights[[127, 0]], atol=1e-7)
    if kernels.native:
        assert project.nbytes < weights.size * (bits + 3) / 8
        for rows in (1, 2, 3, 4):
            np.testing.assert_array_equal(project(x[:rows]), project(x)[:rows])


def test_transposed_matrices_side_by_side_keep_their_own_scales(kernels):
    random = np.random.default_rng(0)
    words = mx.array(random.integers(0, 2**32, (64, 16), np.uint32))
    parts = [from_stored(words, mx.array(random.random(64), mx.float32), 2, 0) for _ in range(2)]
    x = mx.array(random.normal(size=(2, 64)), mx.float32)
    expected = f64(x) @ np.vstack([part.dense() for part in parts]).T
    np.testing.assert_allclose(kernels.projection(parts)(x), expected, atol=2e-3)


def test_the_kernels_refuse_part_of_a_circle(native):
    m = from_stored(mx.zeros((64, 12), mx.uint32), mx.ones(64), 3, 1)
    with pytest.raises(ValueError, match="whole circles of 256"):
        native.projection([m])
