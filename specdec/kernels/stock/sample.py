"""Keyed sampling on stock MLX, with the noise of csrc/sample.cpp."""

import mlx.core as mx

from specdec.kernels.interface import Filters


def sample(logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
    if filters.temperature == 0:
        return mx.argmax(logits, axis=-1).astype(mx.int32)
    # An exponential race: token i finishes at -log(u_i) / weight_i, and the first one wins.
    speeds = _weights(logits, filters) / -mx.log(_uniform(keys, logits.shape[-1]))
    return mx.argmax(speeds, axis=-1).astype(mx.int32)


def probs(logits: mx.array, filters: Filters) -> mx.array:
    weights = _weights(logits, filters)
    return weights / weights.sum(axis=-1, keepdims=True)


def _weights(logits: mx.array, filters: Filters) -> mx.array:
    logits = logits.astype(mx.float32)
    weights = mx.exp((logits - logits.max(axis=-1, keepdims=True)) / filters.temperature)
    return mx.where(weights >= _cutoff(weights, filters), weights, 0)


def _cutoff(weights: mx.array, filters: Filters) -> mx.array | float:
    """The smallest weight that each row keeps, where its largest is 1."""
    floor: mx.array | float = filters.min_p
    if 0 < filters.top_k < weights.shape[-1]:
        edge = mx.topk(weights, filters.top_k, axis=-1).min(axis=-1, keepdims=True)
        weights = mx.where(weights >= edge, weights, 0)
        floor = mx.maximum(floor, edge)
    if filters.top_p < 1:
        falling = mx.sort(weights, axis=-1)[:, ::-1]
        before = mx.cumsum(falling, axis=-1, inclusive=False)
        needed = before < filters.top_p * weights.sum(axis=-1, keepdims=True)
        floor = mx.maximum(floor, mx.where(needed, falling, 1).min(axis=-1, keepdims=True))
    return floor


def _uniform(keys: list[int], size: int) -> mx.array:
    """(rows, size) numbers in (0, 1)."""
    low = mx.array([[key & 0xFFFFFFFF] for key in keys], mx.uint32)
    high = mx.array([[key >> 32] for key in keys], mx.uint32)
    bits = _mix(_mix(mx.arange(size, dtype=mx.uint32) ^ low) + high)
    return ((bits >> 9).astype(mx.float32) + 0.5) * 2.0**-23


def _mix(h: mx.array) -> mx.array:
    h = (h ^ (h >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    h = (h ^ (h >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return h ^ (h >> 16)
