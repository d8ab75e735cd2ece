"""A sequence's part in a round: planned, drafted, verified and then accepted.

Each stage is a fixed record that holds all that is known by then. A batch maps sequences to one.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from specdec.engine.logprobs import LogprobReader
from specdec.engine.sequence import Sequence
from specdec.sampling.verdicts import Verdict
from specdec.speculation import DraftTree, Verification
from specdec.speculation.draft import first_choices
from specdec.speculation.masks import MaskedDraft, constrain
from specdec.speculation.speculator import failing
from specdec.target import Output, Rows

Notes = dict[str, float]  # columns for a round's record
Stage = TypeVar("Stage")
Next = TypeVar("Next")


class Planned(NamedTuple):
    """A chunk of the prompt, or else the anchor and a draft of up to `width`."""

    cache_length: int  # before the pass
    width: int = 0
    chunk: list[int] | None = None
    emits: bool = True  # a prompt's earlier chunks give no token

    @property
    def is_prompt(self) -> bool:
        return self.chunk is not None

    @property
    def is_plain(self) -> bool:
        return self.chunk is None and not self.width


class Drafted(NamedTuple):
    plan: Planned
    draft: DraftTree  # what is to be verified, which may be nothing
    masked: MaskedDraft | None  # set under a constraint
    fed: DraftTree  # the draft, and then any scratch rows

    @classmethod
    def fit(
        cls, sequence: Sequence, plan: Planned, draft: DraftTree, grows: bool = True
    ) -> "Drafted":
        """Fits the draft to any constraint, and its scratch rows to the target's context.

        If it `grows`, it gains the tokens that are forced. An unread anchor has no mask yet.
        """
        text, scratch, masked = sequence.text, draft.scratch, None
        if text.constraint is not None and plan.emits and text.unread is None:
            depth = sequence.max_depth if grows and not plan.is_prompt else 0
            ends = text.end_tokens
            masked = constrain(draft, text.constraint, text.mask, depth, ends, sequence.lossy)
            draft = masked.draft
        if scratch is None:
            return cls(plan, draft, masked, draft)
        scratch = scratch.within(sequence.context_length - plan.cache_length - 1)
        return cls(plan, draft, masked, replace(draft, scratch=scratch).with_scratch())

    @property
    def row_count(self) -> int:
        chunk = self.plan.chunk
        return 1 + len(self.fed.tokens) if chunk is None else len(chunk)

    def rows(self, sequence: Sequence) -> Rows:
        """Its input to the target's pass."""
        plan, _, _, fed = self
        cache, text = sequence.memory.cache, sequence.text
        if plan.chunk is not None:
            scored = len(plan.chunk) if sequence.scores_prompt else int(plan.emits)
            return Rows(cache, plan.chunk, logits=scored)
        if text.unread is not None:
            return Rows(cache, text.unread)
        parents = fed.parent_rows if fed.parents else None
        return Rows(cache, [text.tokens[-1], *fed.tokens], parents=parents)


class Judgement(NamedTuple):
    """What is to be read from the logits of rows that emit."""

    verdict: Verdict
    overflowed: mx.array  # (rows,)
    logprobs: LogprobReader | None  # set if the request wants them
    choices: mx.array | None  # (rows, k), set if the drafter wants them


class Verified(NamedTuple):
    """Its arrays are lazy, until `work` has been evaluated."""

    drafted: Drafted
    output: Output
    prompt_logprobs: LogprobReader | None  # set for a chunk of a prompt that is scored
    judgement: Judgement | None  # set if the plan `emits`, once any mask is known
    work: list[Any]


class Accepted(NamedTuple):
    drafted: Drafted
    output: Output
    emitted: list[int]
    nodes: list[int]  # the draft's nodes that were emitted
    path: list[int]  # the rows that gave an emitted token
    notes: Notes  # the rule's and the constraint's, and the count of scratch rows

    @property
    def rejected(self) -> tuple[int, ...]:
        """The draft's first choices from the place where it went wrong."""
        draft = self.drafted.draft
        if not draft.tokens or len(self.emitted) == len(self.nodes):
            return ()
        nodes = first_choices(draft.parent_nodes, self.path[-1] - 1)
        return tuple(draft.tokens[node] for node in nodes)

    @property
    def confidences(self) -> tuple[float, ...]:
        """The drafter's, in each node that was emitted and in its first choice after them."""
        draft = self.drafted.draft
        if not (given := draft.features.get("confidence")):
            return ()
        following = first_choices(draft.parent_nodes, self.nodes[-1] if self.nodes else -1)
        return tuple(given[node] for node in self.nodes + following[:1])

    def verification(self, sequence: Sequence) -> Verification:
        plan, _, _, fed = self.drafted
        anchor = sequence.text.tokens[-1 - len(self.emitted)]
        taps = self.output.taps
        if plan.is_prompt:
            taps = {tap: states[-1:] for tap, states in taps.items()}
        tokens = [anchor, *fed.tokens]
        return Verification(tokens, fed.parent_rows, self.output.logits, taps, self.path)


class Pass(NamedTuple):
    """A batch whose work is queued on the device."""

    batch: dict[Sequence, Verified]
    committed: dict[Sequence, Notes]  # those whose rows were kept early, with the gate's notes
    drafting: float  # seconds
    idle: float  # the caller's seconds since the last step

    @property
    def is_plain(self) -> bool:
        return bool(self.batch) and all(part.drafted.plan.is_plain for part in self.batch.values())


def live(batch: Mapping[Sequence, Stage]) -> dict[Sequence, Stage]:
    """A sequence may fail, or be cancelled, at any point of a round."""
    return {sequence: part for sequence, part in batch.items() if not sequence.text.finish_reason}


def advance(
    batch: Mapping[Sequence, Stage], step: Callable[[Sequence, Stage], Next]
) -> dict[Sequence, Next]:
    """Takes each live sequence to its next stage. An error ends that one, and leaves it out."""
    results = {}
    for sequence, part in batch.items():
        if not sequence.text.finish_reason:
            with failing(sequence):
                results[sequence] = step(sequence, part)
    return results
