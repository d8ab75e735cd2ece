"""Penalties lower the logits of tokens that a text already has.

Each takes (logits, tokens, draft). The last row of `logits` follows `tokens + draft`, and each row
before it one token less. A row depends on its own past alone, so a draft changes no result.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

Penalty = Callable[[mx.array, Sequence[int], Sequence[int] | mx.array], mx.array]


@dataclass(frozen=True)
class RepetitionPenalty:
    """Scales the logit of every token of the prompt and the output."""

    factor: float

    def __call__(
        self, logits: mx.array, tokens: Sequence[int], draft: Sequence[int] | mx.array
    ) -> mx.array:
        if logits.dtype == mx.float16 and not 0.1 <= self.factor <= 10:
            logits = logits.astype(mx.float32)  # the scores could leave float16's range
        rows, vocab_size = logits.shape
        seen = [token for token in set(tokens) if token < vocab_size]
        ids = mx.concatenate([mx.array(seen, mx.int32), mx.asarray(draft, mx.int32)])
        # (rows, ids). Where a draft token still lies in a row's future, the row repeats ids[0].
        ids = mx.where(_is_past(rows, len(ids)), ids, ids[:1])
        scores = mx.take_along_axis(logits, ids, axis=1)
        scores = mx.where(scores < 0, scores * self.factor, scores / self.factor)
        return mx.put_along_axis(logits, ids, scores, axis=1)


@dataclass(frozen=True)
class CountPenalty:
    """OpenAI's: a token of the output loses `presence` once, and `frequency` for each use."""

    presence: float
    frequency: float
    prompt_length: int

    def __call__(
        self, logits: mx.array, tokens: Sequence[int], draft: Sequence[int] | mx.array
    ) -> mx.array:
        logits = logits.astype(mx.float32)  # half precision would round a small penalty away
        rows, vocab_size = logits.shape
        output = Counter(token for token in tokens[self.prompt_length :] if token < vocab_size)
        seen = mx.array(list(output) or [0], mx.int32)
        uses = mx.array(list(output.values()) or [0], mx.int32)
        ids, counts = seen, mx.broadcast_to(uses, (rows, len(uses)))
        if len(draft):
            drafted = mx.asarray(draft, mx.int32)
            ids = mx.concatenate([seen, drafted])
            in_output = mx.concatenate(
                [uses, (mx.equal(drafted[:, None], seen) * uses).sum(axis=1)]
            )
            # (rows, ids, draft). An id that comes twice gets the same count both times.
            in_draft = mx.equal(ids[:, None], drafted) & _is_past(rows, len(drafted))[:, None]
            counts = in_output + in_draft.sum(axis=2)
        ids = mx.broadcast_to(ids, counts.shape)
        losses = self.frequency * counts + self.presence * (counts > 0)
        return mx.put_along_axis(logits, ids, mx.take_along_axis(logits, ids, axis=1) - losses, 1)


def _is_past(rows: int, count: int) -> mx.array:
    """(rows, count): whether each of a text's last `count` tokens comes before that row's."""
    return mx.arange(count) <= count - rows + mx.arange(rows)[:, None]
