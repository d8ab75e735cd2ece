"""A sequence's part in one pass, and the record that it leaves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from specdec.engine.proposal import Proposal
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
    draft: Proposal = field(default_factory=Proposal)  # the part that is verified
    laws: Sequence[mx.array] = ()  # that its tokens were drawn from, if the rule uses them
    emitted: Sequence[int] = ()
    accepted: Sequence[int] = ()  # nodes of the draft
    notes: dict[str, float] = field(default_factory=dict)

    @classmethod
    def for_anchor(cls, sequence: Decoding) -> "Entry":
        rows = Rows(sequence.cache, sequence.tokens[-1:])
        return cls(sequence, rows, False, sequence.cache.length, sequence.width)

    def emit(self, tokens: Iterable[int]) -> None:
        self.emitted = self.sequence.emit(tokens)
        self.accepted = self.draft.path(self.emitted)

    @property
    def kept(self) -> Sequence[int]:
        """The rows that led to an emitted token."""
        if self.is_prompt:
            return range(len(self.rows.tokens))
        return [0, *(node + 1 for node in self.accepted[: max(0, len(self.emitted) - 1)])]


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
                drafted=entry.draft.depth,
                rows=len(entry.rows.tokens),
                accepted=len(entry.accepted),
                emitted=len(entry.emitted),
                context=entry.context,
                draft_ms=1000 * draft_s / drafting,
                verify_ms=1000 * verify_s * share,
                other_ms=1000 * other_s * share,
                notes=entry.notes,
            )
            sequence.rounds.append(round)
        if entry.emitted:
            chunks.append(sequence.chunk(round))
    return chunks
