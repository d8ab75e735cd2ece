"""Plain steps, each queued before the previous one's token is read.

The device then never waits for Python. Without this the baseline would be slower than mlx-lm's,
and every speed-up would be flattered.
"""

from collections.abc import Iterator
from time import perf_counter

import mlx.core as mx

from specdec.engine.drafting import NoDrafting
from specdec.engine.entries import Entry, record
from specdec.engine.records import Chunk
from specdec.engine.sequence import Decoding
from specdec.target import Rows, Target

Step = list[tuple[Entry, mx.array]]  # with the token that each row gives, perhaps not yet computed


def can_pipeline(sequences: list[Decoding]) -> bool:
    return not any(
        s.width or s.prefilling or s.sampler.processors or s.watch.is_open for s in sequences
    )


def pipelined_steps(
    target: Target, drafting: NoDrafting, sequences: list[Decoding], started: float
) -> Iterator[Chunk]:
    """Runs until the gate wants a draft, or a sequence ends and so makes room for another."""

    def launch(unread: list[mx.array]) -> Step:
        """Feeds each sequence its `unread` token, or else its anchor."""
        entries = [Entry.for_anchor(sequence) for sequence in sequences]
        for entry, token in zip(entries, unread, strict=False):
            entry.rows = Rows(entry.rows.cache, token)
        outputs, step = target.forward([entry.rows for entry in entries], drafting.taps), []
        for entry, output in zip(entries, outputs, strict=True):
            sequence, fed = entry.sequence, entry.rows.tokens if unread else ()
            sequence.cache.commit()
            drafting.observe(entry, output)
            step.append((entry, sequence.sampler.draw(output.logits, sequence.tokens, fed)))
        mx.async_eval([token for _, token in step], [output.taps for output in outputs])
        return step

    step = launch([])
    while step:
        tokens, following = [token for _, token in step], []
        if all(s.room and not s.finish_reason for s in sequences):
            drafting.plan(sequences)
            following = launch(tokens) if can_pipeline(sequences) else []
        mx.eval(tokens)
        verified = perf_counter()

        for entry, token in step:
            entry.emit([int(token)])
        finished = perf_counter()
        chunks = record([e for e, _ in step], 0.0, verified - started, finished - verified)
        step = [(entry, token) for entry, token in following if not entry.sequence.finish_reason]
        yield from chunks
        if not step:  # a step past an end token must not run into the next thing that is timed
            mx.eval([token for _, token in following])
        started = finished  # the next step runs during the caller's time, so that time counts
