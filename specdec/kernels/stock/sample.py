"""Keyed sampling on stock MLX, with the noise of csrc/sample.cpp."""

import math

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
    gaps = logits - logits.max(axis=-1, keepdims=True)
    weights = mx.exp(gaps / filters.temperature)
    return mx.where(gaps >= _cutoff(gaps, filters), weights, 0)


def _cutoff(gaps: mx.array, filters: Filters) -> mx.array | float:
    """The lowest gap that each row keeps. Weights cannot rank the tokens: at a high temperature,
    different logits round to the same weight."""
    floor: mx.array | float = -math.inf
    if filters.min_p:
        floor = filters.temperature * math.log(filters.min_p)
    if 0 < filters.top_k < gaps.shape[-1]:
        edge = mx.topk(gaps, filters.top_k, axis=-1).min(axis=-1, keepdims=True)
        gaps = mx.where(gaps >= edge, gaps, -math.inf)
        floor = mx.maximum(floor, edge)
    if filters.top_p < 1:
        falling = mx.sort(gaps, axis=-1)[:, ::-1]
        weights = mx.exp(falling / filters.temperature)
        before = mx.cumsum(weights, axis=-1, inclusive=False)
        needed = before < filters.top_p * weights.sum(axis=-1, keepdims=True)
        floor = mx.maximum(floor, mx.where(needed, falling, 0).min(axis=-1, keepdims=True))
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
