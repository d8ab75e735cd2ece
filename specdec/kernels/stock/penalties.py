"""`Kernels.penalise` on stock MLX."""

from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from specdec.kernels.interface import Penalties

Draft = Sequence[int] | mx.array


def penalise(
    logits: mx.array, tokens: Sequence[int], draft: Draft, penalties: Penalties
) -> mx.array:
    if penalties.repetition != 1:
        logits = _scale_seen(logits, tokens, draft, penalties.repetition)
    if penalties.presence or penalties.frequency:
        logits = _lower_by_counts(logits, tokens, draft, penalties)
    return logits


def _scale_seen(logits: mx.array, tokens: Sequence[int], draft: Draft, factor: float) -> mx.array:
    if logits.dtype == mx.float16 and not 0.1 <= factor <= 10:
        logits = logits.astype(mx.float32)  # the scores could leave float16's range
    rows, vocab_size = logits.shape
    seen = [token for token in set(tokens) if token < vocab_size]
    ids = mx.concatenate([mx.array(seen, mx.int32), mx.asarray(draft, mx.int32)])
    # (rows, ids). Where a draft token still lies in a row's future, the row repeats ids[0].
    ids = mx.where(_is_past(rows, len(ids)), ids, ids[:1])
    scores = mx.take_along_axis(logits, ids, axis=1)
    scores = mx.where(scores < 0, scores * factor, scores / factor)
    return mx.put_along_axis(logits, ids, scores, axis=1)


def _lower_by_counts(
    logits: mx.array, tokens: Sequence[int], draft: Draft, penalties: Penalties
) -> mx.array:
    logits = logits.astype(mx.float32)  # half precision would round a small penalty away
    rows, vocab_size = logits.shape
    output = Counter(token for token in tokens[penalties.prompt_length :] if token < vocab_size)
    seen = mx.array(list(output) or [0], mx.int32)
    uses = mx.array(list(output.values()) or [0], mx.int32)
    ids, counts = seen, mx.broadcast_to(uses, (rows, len(uses)))
    if len(draft):
        drafted = mx.asarray(draft, mx.int32)
        ids = mx.concatenate([seen, drafted])
        in_output = mx.concatenate([uses, (mx.equal(drafted[:, None], seen) * uses).sum(axis=1)])
        # (rows, ids, draft). An id that comes twice gets the same count both times.
        in_draft = mx.equal(ids[:, None], drafted) & _is_past(rows, len(drafted))[:, None]
        counts = in_output + in_draft.sum(axis=2)
    ids = mx.broadcast_to(ids, counts.shape)
    losses = penalties.frequency * counts + penalties.presence * (counts > 0)
    return mx.put_along_axis(logits, ids, mx.take_along_axis(logits, ids, axis=1) - losses, 1)


def _is_past(rows: int, count: int) -> mx.array:
    """(rows, count): whether each of a text's last `count` tokens comes before that row's."""
    return mx.arange(count) <= count - rows + mx.arange(rows)[:, None]
