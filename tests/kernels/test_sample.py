import mlx.core as mx
import numpy as np
import pytest
from scipy import stats

from specdec.kernels import Filters, select_kernels

FILTERS = [
    Filters(1.0),
    Filters(0.4),
    Filters(1.5, top_k=5),
    Filters(1.0, top_p=0.8),
    Filters(2.0, min_p=0.3),
    Filters(1.3, top_k=9, top_p=0.7, min_p=0.05),
]


def exact_law(logits, filters):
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
def test_draws_follow_the_exact_law(kernels, filters):
    logits, count = np.random.default_rng(1).normal(0, 0.8, 19), 20_000
    tokens = kernels.sample(mx.array(np.tile(logits, (count, 1))), random_keys(count), filters)
    seen, law = np.bincount(np.array(tokens), minlength=19), exact_law(logits, filters)
    assert not seen[law == 0].any()
    assert stats.chisquare(seen[law > 0], count * law[law > 0]).pvalue > 1e-3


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
