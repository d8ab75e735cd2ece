"""A pass, and each sequence's part in it."""

from collections import abc
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.engine.logprobs import LogprobReader
from specdec.engine.sequence import Sequence
from specdec.sampling.verdicts import Verdict
from specdec.speculation import DraftTree, Verification
from specdec.speculation.draft import first_choices
from specdec.speculation.masks import constrain
from specdec.speculation.speculator import NO_DRAFT
from specdec.target import Output, Rows, Tap


class ScheduledRows:
    """A chunk of a sequence's prompt, or its anchor and a draft."""

    output: Output  # set at launch
    verdict: Verdict  # set at launch, if it `emits`
    overflowed: mx.array  # (scored rows,), set with the verdict

    def __init__(self, sequence: Sequence, chunk: list[int] | None, width: int) -> None:
        self.sequence, self.width, self.context = sequence, width, sequence.context
        self.is_prompt, self._chunk = chunk is not None, chunk or []
        self.ends_prompt = self.is_prompt and self.context + len(self._chunk) == len(
            sequence.prompt
        )
        self.emits = self.ends_prompt or not self.is_prompt
        self.is_plain = not (self.is_prompt or width)
        self.draft = NO_DRAFT  # as it is verified
        self.masks: np.ndarray | None = None  # (scored rows, vocabulary), under a constraint
        self.logprobs: LogprobReader | None = None
        self.prompt_logprobs: LogprobReader | None = None
        self.choices: mx.array | None = None  # (scored rows, k), if the drafter wants them
        self.emitted: abc.Sequence[int] = ()
        self.accepted: abc.Sequence[int] = ()  # nodes of the draft
        self.path = [0]  # the scored rows that gave an emitted token
        self.is_committed = False
        self.notes: dict[str, float] = {}
        self._forced: list[bool] = []
        self._forbidden: abc.Collection[int] = ()  # rows

    @classmethod
    def for_step(cls, sequence: Sequence, width: int) -> "ScheduledRows":
        return cls(sequence, None, width)

    @classmethod
    def for_prompt(cls, sequence: Sequence, chunk: int) -> "ScheduledRows":
        """A prompt is cut at the same places, whatever shares its passes and wherever it starts."""
        start = sequence.context
        return cls(sequence, sequence.prompt[start : (start // chunk + 1) * chunk], 0)

    def for_fork(self, sequence: Sequence) -> "ScheduledRows":
        """For another sample of the same prompt, which shares this output and feeds no rows."""
        fork = ScheduledRows(sequence, [], 0)
        fork.output, fork.masks, fork.is_committed = self.output, self.masks, True
        return fork

    def __len__(self) -> int:
        return len(self._chunk) if self.is_prompt else 1 + len(self.draft.tokens)

    @property
    def work(self) -> list[Any]:
        """All that must be evaluated before it is read."""
        work: list[Any] = [self.output.taps, self.sequence.cache.state if self.is_prompt else None]
        work.append(self.prompt_logprobs and self.prompt_logprobs.work)
        if self.emits:
            work += [self.verdict.work, self.overflowed, self.choices]
            work.append(self.logprobs and self.logprobs.work)
        return work

    def add_draft(self, draft: DraftTree | None) -> None:
        sequence, self.draft = self.sequence, draft or NO_DRAFT
        if sequence.constraint is not None and self.emits and not sequence.finish_reason:
            depth = 0 if self.is_prompt else sequence.room - 1
            self.draft, self.masks, self._forced, self._forbidden = constrain(
                self.draft,
                sequence.constraint,
                sequence.mask,
                depth,
                sequence.end_tokens,
                sequence.lossy,
            )

    def for_pass(self) -> Rows:
        sequence, draft = self.sequence, self.draft
        if self.is_prompt:
            scored = len(self) if sequence.scores_prompt else int(self.ends_prompt)
            return Rows(sequence.cache, self._chunk, logits=scored)
        if sequence.unread is not None:
            return Rows(sequence.cache, sequence.unread)
        parents = draft.parent_rows if draft.parents else None
        return Rows(sequence.cache, [sequence.tokens[-1], *draft.tokens], parents=parents)

    def accept(self, emitted: list[int]) -> None:
        self.emitted = emitted
        if self.draft.tokens:
            self.accepted = self.draft.path(emitted)
            self.path = [0, *(node + 1 for node in self.accepted[: len(emitted) - 1])]
        self.notes |= self.verdict.notes
        if self.masks is not None:
            self.sequence.forced = [i for i, node in enumerate(self.accepted) if self._forced[node]]
            self.notes["forced"] = len(self.sequence.forced)
            goes_past = len(emitted) > len(self.accepted)
            self.notes["forbidden"] = int(goes_past and self.path[-1] in self._forbidden)

    @property
    def rejected(self) -> tuple[int, ...]:
        if not self.draft.tokens or len(self.emitted) == len(self.accepted):
            return ()
        nodes = first_choices(self.draft.parent_nodes, self.path[-1] - 1)
        return tuple(self.draft.tokens[node] for node in nodes)

    def kept_taps(self) -> dict[Tap, mx.array]:
        path, taps = self.path, self.output.taps
        if not taps or self.is_prompt or len(path) == len(self):
            return taps
        kept = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(path)
        return {tap: states[kept] for tap, states in taps.items()}

    def verification(self) -> Verification:
        anchor = self.sequence.tokens[-1 - len(self.emitted)]
        logits, taps = self.output.logits, self.output.taps
        if self.is_prompt:
            taps = {tap: states[-1:] for tap, states in taps.items()}
        tokens = [anchor, *self.draft.tokens]
        return Verification(tokens, self.draft.parent_rows, logits, taps, self.path)


@dataclass
class Pass:
    batch: list[ScheduledRows]
    drafting: float  # seconds
    idle: float

    @property
    def is_plain(self) -> bool:
        return bool(self.batch) and all(rows.is_plain for rows in self.batch)


def live(batch: list[ScheduledRows]) -> list[ScheduledRows]:
    """A sequence may fail, or be cancelled, at any point of a round."""
    return [rows for rows in batch if not rows.sequence.finish_reason]
