"""A sequence's part in one pass, and the record that it leaves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from specdec.engine.records import Chunk, Round
from specdec.engine.sequence import Decoding
from specdec.target import Rows


@dataclass
class Entry:
    """A chunk of a sequence's prompt, or its anchor and a draft."""

    sequence: Decoding
    rows: Rows
    is_prompt: bool
    context: int
    width: int = 0
    draft: Sequence[int] = ()
    accepted: int = 0
    emitted: int = 0

    @classmethod
    def for_anchor(cls, sequence: Decoding) -> "Entry":
        rows = Rows(sequence.cache, sequence.tokens[-1:])
        return cls(sequence, rows, False, sequence.cache.length, sequence.width)

    def emit(self, tokens: Iterable[int]) -> None:
        taken = self.sequence.emit(tokens)
        self.emitted = len(taken)
        self.accepted = sum(a == b for a, b in zip(taken, self.draft, strict=False))


def prompt_entries(sequences: list[Decoding], chunk: int) -> list[Entry]:
    """Up to `chunk` rows in all. A prompt is cut at the same places whatever shares its passes."""
    entries, room = [], chunk
    for sequence in sequences:
        prompt, start = sequence.request.prompt, sequence.cache.length
        tokens = prompt[start : start + chunk]
        room -= len(tokens)
        if room < 0:
            break
        rows = Rows(sequence.cache, tokens, logits=int(start + chunk >= len(prompt)))
        entries.append(Entry(sequence, rows, True, start))
    return entries


def record(entries: list[Entry], draft_s: float, verify_s: float, other_s: float) -> list[Chunk]:
    """Shares out a pass's time, so that the sequences' times add up to the wall clock's."""
    rows = sum(len(entry.rows.tokens) for entry in entries)
    drafting = sum(not entry.is_prompt for entry in entries)
    chunks = []
    for entry in entries:
        sequence, share = entry.sequence, len(entry.rows.tokens) / rows
        round = None
        if entry.is_prompt:
            sequence.prefill_seconds += share * (verify_s + other_s + (0 if drafting else draft_s))
        else:
            round = Round(
                width=entry.width,
                drafted=len(entry.draft),
                rows=len(entry.rows.tokens),
                accepted=entry.accepted,
                emitted=entry.emitted,
                context=entry.context,
                draft_ms=1000 * draft_s / drafting,
                verify_ms=1000 * verify_s * share,
                other_ms=1000 * other_s * share,
            )
            sequence.rounds.append(round)
        if entry.emitted:
            chunks.append(sequence.chunk(round))
    return chunks
