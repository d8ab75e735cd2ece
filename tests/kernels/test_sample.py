import mlx.core as mx
import numpy as np
import pytest
from scipy import special, stats

from specdec.kernels import Filters, Penalties, select_kernels
from specdec.sampling import Draws, Sampler, Sampling

FILTERS = [
    Filters(1.0),
    Filters(0.4),
    Filters(1.5, top_k=5),
    Filters(1.0, top_p=0.8),
    Filters(2.0, min_p=0.3),
    Filters(1.3, top_k=9, top_p=0.7, min_p=0.05),
]


def exact_probs(logits, filters):
    p = np.exp((logits - logits.max()) / filters.temperature)
    order = np.argsort(-p)
    if filters.top_k:
        p[order[filters.top_k :]] = 0
    mass_before = np.cumsum(p[order]) - p[order]
    p[order[mass_before >= filters.top_p * p.sum()]] = 0
    p[p < filters.min_p * p.max()] = 0
    return p / p.sum()


def random_keys(count):
    return np.random.default_rng(0).integers(0, 2**64, count, dtype=np.uint64).tolist()


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_exact_distribution(kernels, filters):
    logits, count = np.random.default_rng(1).normal(0, 0.8, 19), 20_000
    tokens = kernels.sample(mx.array(np.tile(logits, (count, 1))), random_keys(count), filters)
    seen, probs = np.bincount(np.array(tokens), minlength=19), exact_probs(logits, filters)
    assert not seen[probs == 0].any()
    assert stats.chisquare(seen[probs > 0], count * probs[probs > 0]).pvalue > 1e-3


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_native_and_stock_draw_the_same_tokens(native, filters):
    logits, keys = mx.array(np.random.default_rng(2).normal(0, 3, (60, 1003))), random_keys(60)
    expected = select_kernels("stock").sample(logits, keys, filters)
    assert native.sample(logits, keys, filters).tolist() == expected.tolist()


@pytest.mark.parametrize("size", [1, 5, 257, 1030])
def test_greedy_takes_the_first_of_the_largest(kernels, size):
    logits = np.random.default_rng(size).integers(-300, 0, (40, size)).astype(np.float32)
    tokens = kernels.sample(mx.array(logits), [0] * 40, Filters())
    assert tokens.tolist() == logits.argmax(axis=1).tolist()


def test_a_token_at_minus_infinity_is_never_drawn(kernels):
    logits = mx.array([[-np.inf, 0, -np.inf, 0]] * 500)
    for filters in (Filters(100.0), Filters(1.0, top_k=3, top_p=0.99)):
        assert set(kernels.sample(logits, random_keys(500), filters).tolist()) == {1, 3}


@pytest.mark.parametrize("temperature", [1e-29, 1e-3, 1.0, 1e6])
def test_extreme_filters_keep_just_the_likeliest_tokens(kernels, temperature):
    logits = np.random.default_rng(3).permutation(257).astype(np.float32)[None] / 1024
    for kept, filters in [
        (1, Filters(temperature, top_k=1)),
        (1, Filters(temperature, top_p=1e-50)),
        (1, Filters(temperature, top_k=9, top_p=1e-50)),
        (1, Filters(temperature, min_p=1.0)),
        (3, Filters(temperature, top_k=3)),
        (257, Filters(temperature, top_k=2**31 - 1, min_p=1e-300)),
    ]:
        weights = np.exp((logits.astype(float) - logits.max()) / temperature)
        weights[logits < np.sort(logits)[0, -kept]] = 0
        probs = kernels.probs(mx.array(logits), filters)
        np.testing.assert_allclose(probs, weights / weights.sum(), rtol=1e-4, atol=1e-30)
        drawn = kernels.sample(mx.array(logits.repeat(20, axis=0)), random_keys(20), filters)
        assert weights[0, np.array(drawn)].all()


@pytest.mark.parametrize("size", [2, 16, 259])
def test_a_row_that_overflowed_is_flagged_and_still_gives_an_id(kernels, size):
    rows = np.zeros((8, size), np.float32)
    rows[1, :-1], rows[2, 0] = -np.inf, 3e38
    rows[3], rows[4, 0], rows[5, -1], rows[6, -1], rows[7] = -np.inf, np.nan, np.nan, np.inf, np.nan
    assert kernels.overflowed(mx.array(rows)).tolist() == [False] * 3 + [True] * 5
    for filters in Filters(), Filters(1.0), FILTERS[-1]:
        assert set(kernels.sample(mx.array(rows), random_keys(8), filters).tolist()) <= {
            *range(size)
        }


@pytest.mark.parametrize("penalty", [0.001, 1e6])
def test_an_extreme_penalty_stays_in_range_on_float16_logits(kernels, penalty):
    logits = mx.array([[70, 90, 80, -1] if penalty < 1 else [-3, -1, -2, -np.inf]], mx.float16)
    sampler = Sampler(kernels, Sampling(repetition_penalty=penalty), Draws(0, ""))
    assert sampler.draw(logits, [0, 1, 2]).item() == 1


@pytest.mark.parametrize("rows", [1, 4])
def test_each_row_is_penalised_by_its_own_past(kernels, rows):
    logits = np.random.default_rng(0).normal(0, 3, (rows, 9)).astype(np.float32)
    tokens, draft, prompt_length = [1, 2, 99, 2, 3, 3], [3, 1, 8], 3  # 99 is an image's
    expected = logits.copy()
    for row, scores in enumerate(expected):
        text = (tokens + draft)[: len(tokens + draft) - (rows - 1 - row)]
        for token in set(text) - {99}:
            scores[token] *= 1.25 if scores[token] < 0 else 0.8
            uses = text[prompt_length:].count(token)
            scores[token] -= 0.5 * bool(uses) + 0.25 * uses
    penalties = Penalties(1.25, 0.5, 0.25, prompt_length)
    found = kernels.penalise(mx.array(logits), tokens, mx.array(draft), penalties)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def awkward_logits(size):
    """Flat, peaked and far from 0; then with most tokens masked, and with all but one."""
    rng = np.random.default_rng(size)
    logits = rng.normal(0, [[0], [1], [30], [3], [3], [3]], (6, size)).astype(np.float32)
    logits[3] += 1e4
    logits[4, 1:][rng.random(size - 1) < 0.8] = -np.inf
    logits[5, :-1] = -np.inf
    return logits


@pytest.mark.parametrize("size", [1, 5, 257, 50_001])
def test_log_softmax_and_entropy_match_scipy(kernels, size):
    logits = awkward_logits(size)
    expected = special.log_softmax(logits.astype(float), axis=1)
    np.testing.assert_allclose(kernels.log_softmax(mx.array(logits)), expected, atol=2e-4)
    entropy = special.entr(np.exp(expected)).sum(axis=1)
    np.testing.assert_allclose(kernels.entropy(mx.array(logits)), entropy, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["log_softmax", "entropy"])
def test_a_row_of_logits_gives_the_same_bits_alone(kernels, name):
    function, logits = getattr(kernels, name), mx.array(awkward_logits(1003), mx.bfloat16)
    assert function(logits).dtype == mx.float32
    alone = mx.concatenate([function(row[None]) for row in logits])
    np.testing.assert_array_equal(function(logits), alone)


@pytest.mark.parametrize("filters", [Filters(), *FILTERS])
def test_a_race_is_repeated_draws_without_the_winners(kernels, filters):
    rng = np.random.default_rng(0)
    logits, keys = rng.normal(0, 3, (40, 301)).astype("f"), list(range(40))
    logits[0, 2:] = logits[1] = -np.inf  # two possible tokens, and none
    ranked = np.array(kernels.race(mx.array(logits), keys, filters, 5))
    for place in range(5):
        drawn = np.array(kernels.sample(mx.array(logits), keys, filters))
        is_possible = (logits[keys, drawn] > -np.inf) | (place == 0)
        np.testing.assert_array_equal(ranked[:, place], np.where(is_possible, drawn, -1))
        logits[keys, drawn] = -np.inf
