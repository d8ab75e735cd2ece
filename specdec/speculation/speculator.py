"""Every call to a gate. The engine, replay and `check_gate` all go through here."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from specdec.errors import SpecdecError
from specdec.speculation.draft import NEGLIGIBLE, DraftTree
from specdec.speculation.protocols import (
    MAX_BEAM,
    MAX_WIDTH,
    Candidate,
    Features,
    Gate,
    GoesOn,
    Prices,
    Situation,
    Text,
)
from specdec.speculation.traits import gate_traits_of

log = logging.getLogger(__name__)

NO_DRAFT = DraftTree()


class SequenceView(Text, Protocol):
    """What the speculator needs of a sequence, be it live, traced or a toy."""

    @property
    def cache_length(self) -> int:
        """Tokens in the target's cache."""

    @property
    def max_width(self) -> int: ...

    @property
    def chains_only(self) -> str:
        """What keeps it from verifying trees, if anything does."""

    def fail(self, error: BaseException) -> None: ...


class DraftSize(NamedTuple):
    width: int
    beam: int | None  # None asks for a chain


S = TypeVar("S", bound=SequenceView)
# A live drafter, a trace or the toy model. It leaves out any sequence that it has failed.
DraftSource = Callable[[Mapping[S, DraftSize]], Mapping[S, DraftTree]]


class failing:
    """An error in the block ends these sequences, and no other. Ctrl-C is also raised.

    It is a class, since a round enters it often, and `contextmanager` costs several times as much.
    """

    def __init__(self, *sequences: SequenceView) -> None:
        self._sequences = sequences

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not None:
            for sequence in self._sequences:
                sequence.fail(error)
        return isinstance(error, Exception)


class ProbeTracker:
    """Compares a draft's first choices with the tokens that follow, verified or not.

    Its methods return (tried, right) once a draft has been judged.
    """

    def __init__(self) -> None:
        self.guesses: Sequence[int] = ()
        self._right = 0

    def start(self, guesses: Sequence[int]) -> tuple[int, int] | None:
        right = self._right if self.guesses else 0  # the last draft was right as far as it got
        self.guesses = guesses
        self._right = 0
        return (right, right) if right else None

    def see(self, emitted: Sequence[int], verified: bool) -> tuple[int, int] | None:
        """A draft that was not verified at all stays open until its tokens are all judged."""
        guesses, missed = self.guesses, False
        if not guesses:
            return None
        for token in emitted[: len(guesses) - self._right]:
            missed = token != guesses[self._right]
            if missed:
                break
            self._right += 1
        if not (missed or verified or self._right == len(guesses)):
            return None
        self.guesses = ()
        return self._right + missed, self._right


@dataclass(slots=True)
class Progress:
    """Where one sequence stands with the gate."""

    gate_state: Any  # what `Gate.start` returned
    behind: int  # rows that the drafter must read before it can draft
    probe: ProbeTracker = field(default_factory=ProbeTracker)
    width: int | None = None  # the planned round's, from `plan` until `settle`
    kept: DraftTree | None = None  # what the gate kept of that round's draft
    met_static: bool = False  # whether the drafter has given a static draft


def _goes_on(gate: Gate, state: Any, sequence: Callable[[], Any], features: Features) -> bool:
    with failing(sequence()):
        return gate.goes_on(state, features)
    return False


class Speculator(Generic[S]):
    """A round calls `plan`, `draft` and `settle`, in that order."""

    def __init__(
        self, gate: Gate, source: DraftSource[S], drafter: str, prices: Prices | None
    ) -> None:
        if not hasattr(gate, "width"):
            raise SpecdecError(f"The gate {gate.name} has no width. Call super().__init__(width).")
        self._gate, self._source, self._drafter, self._prices = gate, source, drafter, prices
        self.features, self.branching = tuple(gate.needs_features), gate.branching
        self._stops_drafts = gate_traits_of(gate).stops_drafts
        self._said_chains = False
        self.states: dict[S, Progress] = {}

    def start(self, sequence: S, reused: int = 0) -> GoesOn | None:
        """Returns the `goes_on` callback for the drafter. Each call waits for the device, so it is
        None unless the gate defines `goes_on`. `reused` tokens came from a prefix cache."""
        state = self.states[sequence] = Progress(self._gate.start(), sequence.cache_length - reused)
        if not self._stops_drafts:
            return None
        # The sequence will hold this, and a cycle would keep its cache alive.
        return partial(_goes_on, self._gate, state.gate_state, weakref.ref(sequence))

    def end(self, sequence: S, prompt: int, length: int, is_whole: bool) -> None:
        """Takes the arguments of `Gate.on_end`, which hears only of sequences that it started."""
        if state := self.states.pop(sequence, None):
            with failing(sequence):
                self._gate.on_end(state.gate_state, prompt, length, is_whole)

    def plan(self, sequences: Sequence[S], prompt_rows: int = 0) -> None:
        """Settles the widths of sequences that share a pass. The gate is asked once a round."""
        unplanned = [sequence for sequence in sequences if self.states[sequence].width is None]
        if not unplanned:
            return
        candidates = list(map(self._candidate, unplanned))
        widths = self._gate.plan(Situation(candidates, prompt_rows, self._prices, self._drafter))
        if not isinstance(widths, Sized) or len(widths) != len(candidates):
            raise SpecdecError(
                f"The gate {self._gate.name} planned {widths!r}. Give a width for each candidate."
            )
        for sequence, candidate, width in zip(unplanned, candidates, widths, strict=True):
            self.states[sequence].width = max(0, min(int(width), candidate.limit))

    def width(self, sequence: S) -> int:
        return self.states[sequence].width or 0

    def is_probing(self, sequence: S) -> bool:
        """Whether the gate waits to hear if the next token is one that it left out."""
        return bool(self.states[sequence].probe.guesses)

    def draft(self, sequences: Sequence[S]) -> dict[S, DraftTree]:
        """What is to be verified, for each sequence that has a width."""
        if not sequences:
            return {}
        sizes, nodes, drafts = {}, {}, {}
        for sequence in filter(self.width, sequences):
            with failing(sequence):
                nodes[sequence], beam = self._tree(sequence)
                sizes[sequence] = DraftSize(self.width(sequence), beam if nodes[sequence] else None)
        proposed = self._source(sizes) if sizes else {}
        for sequence, draft in proposed.items():
            with failing(sequence):
                state = self.states[sequence]
                self._review(state, state.probe.start(draft.main_path().tokens))
                if draft.static or (draft.parents is not None and not nodes[sequence]):
                    state.kept = self._admit(sequence, draft.as_static())
                else:
                    state.kept = self._keep(state, draft, nodes[sequence])
                drafts[sequence] = state.kept
        return drafts

    def settle(self, sequence: S, emitted: Sequence[int]) -> dict[str, float]:
        """Tells the gate how the round ended, and returns its notes for the record."""
        state = self.states[sequence]
        state.behind = 0 if state.width else state.behind + 1
        kept = state.kept or NO_DRAFT
        state.width = state.kept = None
        self._gate.observe(state.gate_state, kept.depth, len(kept.path(emitted)))
        self._review(state, state.probe.see(emitted, verified=bool(kept.tokens)))
        notes = self._gate.notes(state.gate_state)
        columns = {f"gate.{name}": float(value) for name, value in notes.items()}
        return columns | {"static": float(kept.static)} if state.met_static else columns

    def _candidate(self, sequence: S) -> Candidate:
        state, room = self.states[sequence], sequence.max_width
        limit = min(self._gate.width, room)
        cache_length = sequence.cache_length
        return Candidate(state.gate_state, cache_length, limit, sequence, state.behind, room)

    def _tree(self, sequence: S) -> tuple[int, int]:
        nodes, beam = self._gate.tree(self.states[sequence].gate_state)
        if nodes and not (0 < nodes <= MAX_WIDTH and 0 < beam <= MAX_BEAM):
            raise SpecdecError(
                f"The gate {self._gate.name} asks for {nodes} nodes and a beam of {beam}. "
                f"Ask for up to {MAX_WIDTH} nodes, and a beam from 1 to {MAX_BEAM}."
            )
        if not (nodes and sequence.chains_only):
            return nodes, beam
        if self.branching.likeliest:
            raise SpecdecError(
                f"The gate {self._gate.name} needs trees, but {sequence.chains_only} verifies "
                "none. Change one of the two."
            )
        if not self._said_chains:
            log.warning("%s verifies no trees, so the drafts are chains.", sequence.chains_only)
            self._said_chains = True
        return 0, 1

    def _admit(self, sequence: S, draft: DraftTree) -> DraftTree:
        state, rows = self.states[sequence], draft.with_scratch()
        if sequence.chains_only and rows.branches:
            raise SpecdecError(
                f"The drafter {self._drafter} gives a static tree, but {sequence.chains_only} "
                "verifies no trees. Change one of the two."
            )
        if len(rows.tokens) > MAX_WIDTH:
            raise SpecdecError(
                f"The drafter {self._drafter} gives a static draft of {len(rows.tokens)} rows. "
                f"Give up to {MAX_WIDTH}."
            )
        state.met_static = True
        admitted = self._gate.admits(state.gate_state, len(rows.tokens), draft.depth)
        # A sampled draft's size may depend on its tokens, so dropping it could bias the output.
        return draft if admitted or draft.probs else NO_DRAFT

    def _keep(self, state: Progress, draft: DraftTree, nodes: int) -> DraftTree:
        def ask(shown: DraftTree) -> int:
            features: dict[str, Any] = {"token": shown.tokens} | shown.features
            if shown.parents is not None:
                features["parent"] = shown.parents
            return self._gate.keep(state.gate_state, len(shown.tokens), features)

        if draft.probs:
            # Dropping a sampled token for what it turned out to be would bias the output. So the
            # gate sees the draft incrementally, and the first token that it turns down is verified.
            draft = draft if draft.parents is None else draft.head(nodes)
            heads = map(draft.head, range(1, len(draft.tokens) + 1))
            return next((head for head in heads if ask(head) < len(head.tokens)), draft)
        if draft.parents is not None:
            draft = draft.best_first(nodes, 0.0 if self.branching.likeliest else NEGLIGIBLE)
        return draft.head(max(0, ask(draft)))

    def _review(self, state: Progress, result: tuple[int, int] | None) -> None:
        if result:
            self._gate.review(state.gate_state, *result)
