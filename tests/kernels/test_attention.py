import mlx.core as mx
import numpy as np
import pytest

from specdec.kernels import AttentionSpec, Rope, Span, select_kernels
from specdec.target import Cache


def make_spec(heads=4, kv_heads=2, dim=16, rotated=None, rope_scale=1.0, interleaved=False, **rest):
    pairs = (dim if rotated is None else rotated) // 2
    rope = Rope(tuple(1000.0 ** -(np.arange(pairs) / max(pairs, 1))), rope_scale, interleaved)
    return AttentionSpec(heads, kv_heads, dim, dim**-0.5, rope, **{"half_cache": False, **rest})


def make_rows(spec, count, seed=0):
    columns = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    return np.random.default_rng(seed).normal(size=(count, columns)).astype(np.float32)


def through_cache(x, bits):
    """Affine in groups of 64, with the scale and the bias in float16."""
    groups = []
    for group in np.split(x, range(64, x.shape[-1], 64), axis=-1) if bits else ():
        low, high = group.min(axis=-1, keepdims=True), group.max(axis=-1, keepdims=True)
        scale, bias = (np.float16(y).astype(float) for y in ((high - low) / (2**bits - 1), low))
        groups.append(np.rint((group - bias) / scale).clip(0, 2**bits - 1) * scale + bias)
    return np.concatenate(groups, axis=-1) if bits else x


def reference(spec, x, visible=True):
    weights, v = weights_and_values(spec, x, visible)
    return np.einsum("hqk,khd->qhd", weights, v).reshape(len(x), -1)


def weights_and_values(spec, x, visible=True):
    """Causal attention over a chain, with RoPE as a complex rotation."""
    count, pairs = len(x), len(spec.rope.frequencies)
    heads = x.astype(np.float64).reshape(count, -1, spec.head_dim)
    q, k, v = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    turn = spec.rope.scale * np.exp(1j * np.outer(range(count), spec.rope.frequencies))[:, None]
    real = np.arange(pairs) * (2 if spec.rope.interleaved else 1)
    imaginary = real + (1 if spec.rope.interleaved else pairs)
    for part in (q, k):
        z = (part[..., real] + 1j * part[..., imaginary]) * turn
        part[..., real], part[..., imaginary] = z.real, z.imag
    k, v = (through_cache(part, spec.cache_bits) for part in (k, v))
    k, v = (np.repeat(part, spec.heads // spec.kv_heads, axis=1) for part in (k, v))
    age = np.subtract.outer(range(count), range(count))
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) * spec.scale)
    weights *= (age >= 0) & (age < (spec.window or count)) & (visible | (age == 0))
    return weights / weights.sum(axis=-1, keepdims=True), v


class Runner:
    def __init__(self, kernels, spec):
        self.kernels, self.attention = kernels, kernels.attention(spec)
        self.cache = Cache([self.attention.new_cache()])

    def pend(self, x, parents=None):
        span = self.cache.span(len(x), parents)
        out = self.attention(mx.array(x), self.kernels.layout([span]), self.cache.layers)
        self.cache.extend(span)
        return out

    def feed(self, x, step=None):
        """Never evaluates."""
        outs = []
        for start in range(0, len(x), step or len(x)):
            outs.append(self.pend(x[start : start + (step or len(x))]))
            self.cache.commit()
        return mx.concatenate(outs)


def assert_same(kernels, actual, expected):
    if kernels.exact:
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize(
    "spec",
    [
        make_spec(),
        make_spec(heads=1, kv_heads=1, dim=2),
        make_spec(heads=9, kv_heads=3, dim=64),
        make_spec(heads=20, kv_heads=1, dim=22),
        make_spec(dim=37, rotated=12),
        make_spec(dim=130, interleaved=True, rope_scale=1.2),
        make_spec(rotated=0),
        make_spec(window=1),
        make_spec(window=45),
    ],
)
@pytest.mark.parametrize("step", [7, 300])
def test_matches_numpy(kernels, spec, step):
    x = make_rows(spec, 300)
    np.testing.assert_allclose(Runner(kernels, spec).feed(x, step), reference(spec, x), atol=1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dim", [16, 37, 64, 130])
def test_a_quantised_cache_matches_numpy(kernels, bits, dim):
    spec = make_spec(dim=dim, cache_bits=bits)
    x = make_rows(spec, 150)
    errors = np.abs(Runner(kernels, spec).feed(x, 50) - reference(spec, x))
    # A rare value rounds the other way. Stock MLX places its levels a little differently.
    assert errors.mean() < (1e-4 if kernels.native else 0.6 / 2**bits)


def test_the_float16_cache_is_close(native):
    spec = make_spec(dim=22, half_cache=True)
    x = make_rows(spec, 150)
    np.testing.assert_allclose(Runner(native, spec).feed(x, 50), reference(spec, x), atol=3e-3)


@pytest.mark.parametrize("cache", [{}, {"half_cache": True}, {"cache_bits": 8}, {"cache_bits": 4}])
def test_what_a_cache_cannot_hold_is_nan_for_just_the_rows_that_see_it(native, cache):
    spec = make_spec(heads=2, kv_heads=1, dim=22, rotated=0, **cache)
    x, parents = make_rows(spec, 9), [-1, 0, 0, 1, 2]  # row 1 is bad, and only row 3 follows it

    def results(nodes):
        runner = Runner(native, spec)
        runner.feed(x[:3])
        tree = np.array(runner.pend(nodes, parents))
        runner.cache.commit([0, 2])  # which leaves stale slots behind
        runner.cache = runner.cache.fork()
        return np.vstack([tree, runner.feed(x[8:])])

    expected = results(x[3:8])
    expected[[1, 3]] = np.nan
    for value in [np.nan, np.inf, -np.inf, *([7e4, -7e4] if cache else [])]:
        for column in 44, 65, 66, 87:  # the ends of the key and of the value
            nodes = x[3:8].copy()
            nodes[1, column] = value
            np.testing.assert_array_equal(results(nodes), expected)


@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize("cache", [{}, {"half_cache": True}, {"cache_bits": 8}, {"cache_bits": 4}])
def test_a_row_is_bit_identical_at_any_row_and_thread_count(native, window, cache):
    spec = make_spec(heads=6, dim=24, window=window, **cache)
    x = make_rows(spec, 280)
    expected = np.array(Runner(select_kernels(native.name, 1), spec).feed(x, 1))
    for threads, step in [(1, 280), (2, 2), (2, 5), (3, 33), (5, 129)]:
        runner = Runner(select_kernels(native.name, threads), spec)
        np.testing.assert_array_equal(runner.feed(x, step), expected)


def test_a_pass_depends_on_earlier_ones_that_nobody_evaluated(kernels):
    spec = make_spec()
    x, runner = make_rows(spec, 140), Runner(kernels, spec)
    runner.feed(x[:100], 30)
    runner.pend(make_rows(spec, 9, seed=1))
    runner.cache.rollback()
    runner.feed(x[100:139])
    np.testing.assert_allclose(runner.feed(x[139:]), reference(spec, x)[139:], atol=1e-4)


def test_a_rejected_pass_keeps_its_result_when_evaluated_after_its_replacement(kernels):
    spec = make_spec()
    x, runner = make_rows(spec, 12), Runner(kernels, spec)
    runner.feed(x[:8])
    rejected = runner.pend(x[8:])
    runner.cache.rollback()
    mx.eval(runner.feed(make_rows(spec, 4, seed=1)))
    np.testing.assert_allclose(rejected, reference(spec, x)[8:], atol=1e-4)


@pytest.mark.parametrize(("window", "bits"), [(0, 0), (3, 0), (40, 0), (0, 4), (40, 8)])
@pytest.mark.parametrize("seed", range(4))
def test_each_row_of_a_tree_equals_its_own_chain(kernels, window, bits, seed):
    spec, rng = make_spec(window=window, cache_bits=bits), np.random.default_rng(seed)
    past, nodes = make_rows(spec, [1, 14, 120, 250][seed]), make_rows(spec, 24, seed=9)
    parents = [int(rng.integers(max(-1, i - 4), i)) for i in range(24)]
    tree = Runner(kernels, spec)
    tree.feed(past)
    out = mx.concatenate([tree.pend(nodes[:10], parents[:10]), tree.pend(nodes[10:], parents[10:])])

    paths = {-1: []}
    for node, parent in enumerate(parents):
        paths[node], chain = [*paths[parent], node], Runner(kernels, spec)
        assert_same(kernels, out[node], chain.feed(np.vstack([past, nodes[paths[node]]]))[-1])
    tree.cache.commit(paths[23])
    after = make_rows(spec, 3, seed=5)
    assert_same(kernels, tree.feed(after), chain.feed(after))


def test_sequences_that_share_a_pass_do_not_see_each_other(kernels):
    spec = make_spec()
    xs = [make_rows(spec, count, seed=count) for count in (5, 131, 1)]
    attention = kernels.attention(spec)
    layout = kernels.layout([Span(0, list(range(-1, len(x) - 1)), len(x)) for x in xs])
    out = attention(mx.array(np.vstack(xs)), layout, [attention.new_cache() for _ in xs])
    assert_same(kernels, out, np.vstack([Runner(kernels, spec).feed(x) for x in xs]))


def test_a_window_bounds_the_cache(kernels):
    spec = make_spec(window=16)
    windowed, full = Runner(kernels, spec), Runner(kernels, make_spec())
    for runner in (windowed, full):
        mx.eval(runner.feed(make_rows(spec, 1500), 20))
    assert windowed.cache.nbytes < full.cache.nbytes / 4


def test_misuse_is_refused_before_memory_is_touched(native):
    spec = make_spec()
    attention, x = native.attention(spec), mx.array(make_rows(spec, 1))
    cache, one_row = attention.new_cache(), native.layout([Span(0, [-1], 1)])
    with pytest.raises(ValueError, match="float32 of shape"):
        attention(x[:, 1:], one_row, [cache])
    with pytest.raises(ValueError, match="a cache for each span"):
        attention(x, one_row, [])
    with pytest.raises(ValueError, match="another layer"):
        attention(x, one_row, [native.attention(make_spec(dim=8)).new_cache()])
    with pytest.raises(ValueError, match="holds 0 tokens"):
        attention(x, native.layout([Span(500, [-1], 1)]), [cache])
    with pytest.raises(ValueError, match="pending rows"):
        cache.keep(0, [0, 900])
    with pytest.raises(ValueError, match="parent"):
        native.layout([Span(0, [-1, 1], 2)])
    with pytest.raises(ValueError, match="multiple of kv_heads"):
        native.attention(make_spec(heads=3))


VIEWED = [
    make_spec(),
    make_spec(heads=3, kv_heads=3, dim=70),
    make_spec(heads=20, kv_heads=1, window=150),
    make_spec(dim=64, cache_bits=8),
]


def tolerance_of(kernels, spec):
    """Stock MLX rounds a quantised cache in its own way."""
    return 2e-4 if not spec.cache_bits else 2e-3 if kernels.native else 5e-2


@pytest.mark.parametrize("spec", VIEWED)
@pytest.mark.parametrize("count", [0, 5, 200])
def test_in_a_view_each_head_sees_its_own_positions_and_no_trace_stays(kernels, spec, count):
    x, runner, rng = make_rows(spec, 305), Runner(kernels, spec), np.random.default_rng(count)
    runner.feed(x[:301], 100)
    positions, other = rng.integers(0, 301, (spec.kv_heads, count)), make_rows(spec, 4, seed=1)
    with runner.cache.view([positions]):
        first = runner.pend(other[:1])
        tree = runner.pend(other[1:], parents=[0, 0, 2])
    visible = np.array([np.isin(range(304), [*seen, 301, 302, 303]) for seen in positions])
    visible = visible.repeat(spec.heads // spec.kv_heads, axis=0)[:, None]
    expected = reference(spec, np.vstack([x[:301], other[[0, 2, 3]]]), visible)[301:]
    actual = mx.concatenate([first, tree[1:]])
    np.testing.assert_allclose(actual, expected, atol=tolerance_of(kernels, spec))
    assert_same(kernels, runner.feed(x[301:]), Runner(kernels, spec).feed(x, 301)[301:])


@pytest.mark.parametrize("spec", VIEWED)
def test_a_view_of_everything_changes_no_bit(native, spec):
    x, runner = make_rows(spec, 140), Runner(native, spec)
    runner.feed(x[:135])
    with runner.cache.view(range(135)):
        viewed = runner.pend(x[135:])
    np.testing.assert_array_equal(viewed, runner.feed(x[135:]))


@pytest.mark.parametrize("spec", [*VIEWED, make_spec(window=3)])
@pytest.mark.parametrize(("chunk", "tokens"), [(1, 1), (32, 2), (23, 6)])
def test_tracked_attention_is_that_of_the_latest_kept_rows(kernels, spec, chunk, tokens):
    x, wrong, runner = make_rows(spec, 290), make_rows(spec, 2, seed=1), Runner(kernels, spec)
    runner.feed(x[:30])
    runner.cache.track_attention(chunk, tokens)
    np.testing.assert_array_equal(
        runner.cache.attention()[0], np.zeros((spec.kv_heads, -(-30 // chunk)))
    )
    outs = runner.feed(x[30:287], 100)
    with runner.cache.view([0]):
        runner.pend(wrong)
    runner.pend(np.vstack([wrong[:1], x[287:288]]), parents=[-1, -1])
    runner.pend(np.vstack([wrong[1:], x[288:]]), parents=[1, 1, 3])
    runner.cache.commit([1, 3, 4])

    weights = weights_and_values(spec, x)[0][:, -tokens:].reshape(spec.kv_heads, -1, 290)
    expected = np.add.reduceat(weights.mean(axis=1), range(0, 290, chunk), axis=1)
    (actual,) = runner.cache.attention()
    np.testing.assert_allclose(actual, expected, atol=tolerance_of(kernels, spec) / 10)
    assert_same(kernels, outs, Runner(kernels, spec).feed(x[:287])[30:])


def test_a_view_that_is_misused_says_so_and_leaves_the_cache_whole(kernels):
    spec = make_spec()
    x, runner = make_rows(spec, 12), Runner(kernels, spec)
    runner.feed(x[:10])
    cache = runner.cache
    for positions, message in [
        ([10], "from 0 to 9"),
        ([-1], "from 0 to 9"),
        ([0.5], "integers"),
        ([[0], [1]], "for 1 layers, not 2"),
        ([[[0], [1], [2]]], r"\(2, count\)"),
    ]:
        with pytest.raises(ValueError, match=message), cache.view(positions):
            pass
    with pytest.raises(ValueError, match="no other view"), cache.view([0]), cache.view([1]):
        pass
    with pytest.raises(ValueError, match="cannot be committed"), cache.view([0]):
        runner.pend(x[:1])
        cache.commit()
    with pytest.raises(ValueError, match="track_attention"):
        cache.attention()
    with cache.view([0]):
        runner.cache = cache.fork()  # which sees everything
    np.testing.assert_allclose(runner.feed(x[10:]), reference(spec, x)[10:], atol=2e-4)
