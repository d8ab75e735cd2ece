"""A round in which some row's logits have overflowed. Only a row that is kept ends the sequence."""

from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx

from specdec.engine.batch import ScheduledRows
from specdec.errors import SpecdecError
from specdec.target import Output, Rows, Tap, Target


def tokens_before_overflow(
    target: Target, rows: ScheduledRows, taps: Sequence[Tap], judge: Callable[[ScheduledRows], None]
) -> Iterator[int]:
    """The verdict's tokens, as far as one whose own row has overflowed. That token is the next
    round's anchor, so the sequence ends just where plain decoding would."""
    if rows.draft.tokens and not target.exact:
        _verify_apart(target, rows, taps)
        judge(rows)
    if rows.overflowed[0]:
        raise _error(target, len(rows.sequence.tokens) - len(rows.sequence.prompt))
    tokens = []
    for token in rows.verdict:
        yield token
        tokens.append(token)
        if any(rows.overflowed[node + 1] for node in rows.draft.path(tokens)[len(tokens) - 1 :]):
            return


def _verify_apart(target: Target, rows: ScheduledRows, taps: Sequence[Tap]) -> None:
    """Verifies the draft's main path again, a row at a time. MLX's attention weighs a masked row
    by 0, so its NaN spreads to the other rows. Dropping the draft would bias a sampling rule."""
    cache = rows.sequence.cache
    cache.rollback()
    if rows.draft.parents:
        rows.add_draft(rows.draft.main_path())
    tokens = rows.sequence.tokens[-1], *rows.draft.tokens
    steps = [target.forward([Rows(cache, [token])], taps)[0] for token in tokens]
    rows.output = Output(
        mx.concatenate([step.logits for step in steps]),
        {tap: mx.concatenate([step.taps[tap] for step in steps]) for tap in taps},
    )


def _error(target: Target, emitted: int) -> SpecdecError:
    cache = ", and no target.kv_bits" if target.kv_bits else ""
    return SpecdecError(
        f"{target.name} gives logits that are not numbers for token {emitted + 1} of the answer: "
        "an activation overflowed, or was too large for the cache. "
        f"Check its weights, or try target.weights=f32{cache}."
    )
