"""Attention over many drafts at once, each of which branches off a text."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.kernels.interface import AttentionSpec, Norm

if TYPE_CHECKING:
    from specdec.kernels.gradients.stock import StockGradients

BITS = 21  # for each field of the sort key that `_rank` packs


class Places(NamedTuple):
    """Where each row of a training pass stands. Rows of one sequence are together.

    A row of the text itself sees the text up to its position. A row of a draft sees the first
    `fork` positions of the text, and the rows of its own draft: those with the same fork.
    """

    sequence: np.ndarray
    position: np.ndarray
    fork: np.ndarray | None = None


class KeyRanges(NamedTuple):
    """In `order`, each row sees two runs of keys: [first, end) of the text, then of its draft."""

    order: np.ndarray  # (keys,)
    ranges: np.ndarray  # (rows, 4)
    sequence: np.ndarray  # (rows,)


@dataclass
class TrainingCache:
    """A layer's keys and values from every pass so far."""

    keys: list[mx.array] = field(default_factory=list)
    values: list[mx.array] = field(default_factory=list)
    ranks: list[np.ndarray] = field(default_factory=list)


class BranchAttention:
    def __init__(self, kernels: "StockGradients", spec: AttentionSpec) -> None:
        if spec.shared or spec.norm_values or spec.rope.interleaved:
            raise SpecdecError(
                "Training has no shared caches, value norms or interleaved RoPE. "
                "Train another drafter."
            )
        self._kernels, self._spec = kernels, spec

    def new_cache(self) -> TrainingCache:
        return TrainingCache()

    def __call__(self, x: mx.array, layout: Places, caches: list[TrainingCache]) -> mx.array:
        spec, (cache,) = self._spec, caches
        size = spec.kv_heads * spec.head_dim
        if spec.writes_only:
            keys, values = mx.split(x, 2, axis=1)
        else:
            queries, keys, values = mx.split(x, [x.shape[1] - 2 * size, x.shape[1] - size], axis=1)
        angles = np.outer(layout.position, spec.rope.frequencies).astype(np.float32)
        turns = [mx.array(turn(angles) * spec.rope.scale) for turn in (np.cos, np.sin)]
        cache.keys.append(self._prepare(keys, spec.key_norm, turns))
        cache.values.append(values)
        cache.ranks.append(_rank(layout.sequence, layout.fork, layout.position))
        if spec.writes_only:
            return keys

        if spec.gated:
            pairs = mx.split(queries.reshape(len(x), spec.heads, -1), 2, axis=2)
            queries, gates = (half.reshape(len(x), -1) for half in pairs)
        out = self._kernels.attend(
            self._prepare(queries, spec.query_norm, turns),
            mx.concatenate(cache.keys),
            mx.concatenate(cache.values),
            self._key_ranges(layout, np.concatenate(cache.ranks)),
            spec,
        )
        return out * mx.sigmoid(gates) if spec.gated else out

    def _prepare(self, x: mx.array, norm: Norm | None, turns: list[mx.array]) -> mx.array:
        dim = self._spec.head_dim
        if norm is not None:
            x = self._kernels.rms_norm(x.reshape(-1, dim), norm).reshape(x.shape)
        return self._kernels.rotate(x, turns[0], turns[1], dim)

    def _key_ranges(self, layout: Places, ranks: np.ndarray) -> KeyRanges:
        sequence, position, fork = layout
        order = np.argsort(ranks, kind="stable")

        def find(fork: np.ndarray | None, position: np.ndarray) -> np.ndarray:
            return np.searchsorted(ranks[order], _rank(sequence, fork, position))

        window = self._spec.window
        oldest = np.maximum(position - window + 1, 0) if window else np.zeros_like(position)
        if fork is None:
            ranges = [find(None, oldest), find(None, position + 1), 0 * position, 0 * position]
        else:
            end = np.full_like(position, 2**BITS - 1) if self._spec.bidirectional else position + 1
            text = find(None, np.minimum(oldest, fork)), find(None, fork)
            ranges = [*text, find(fork, oldest), find(fork, end)]
        return KeyRanges(
            order.astype(np.int32), np.stack(ranges, axis=1).astype(np.int32), sequence
        )


def _rank(sequence: np.ndarray, fork: np.ndarray | None, position: np.ndarray) -> np.ndarray:
    """Sorts keys by sequence, then the text before its drafts, then by position."""
    branch = 0 if fork is None else fork.astype(np.int64) + 1
    return (sequence.astype(np.int64) << BITS | branch) << BITS | position
