"""`check_drafter`: does a drafter keep its side of the contract?

A faulty drafter still gives the right text, only more slowly, so its faults are easy to miss.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from specdec.engine import Engine, Generation, Request
from specdec.errors import SpecdecError
from specdec.gates import FixedGate
from specdec.sampling import Sampling
from specdec.speculation import MAX_WIDTH, Draft, Drafter, restoring, traits_of
from specdec.speculation.cursor import propose
from specdec.speculation.draft import as_floats
from specdec.speculation.forcing import TeacherForcing
from specdec.speculation.state import pack_state, unpack_state
from specdec.target import Prompt, Target

PROMPTS = ("Count from one to ten and from one to ten again", "What is a cat and what is a dog")
NEW_TOKENS, WIDTH, SKIPPED = 24, 4, 3
NEAR_TIES = 0.25  # the share of drafts that may differ where rounding depends on the row count
STATE_ADVICE = (
    "Keep all that belongs to a sequence in the state that `start` returns, and all that lasts "
    "across prompts in `state_dict` and `load_state_dict`."
)

Drafts = dict[tuple[int, int], list[int]]  # all the tokens, by (sequence, anchor)


def check_drafter(drafter: Drafter, target: Target, prompts: Sequence[Prompt] = PROMPTS) -> None:
    """Raises SpecdecError, with the rule that was broken, unless the drafter:

    - proposes the target's ids, at most `width` deep, with a value of each feature for each;
    - leaves the context's tokens alone;
    - drafts the same for a sequence whatever came before it, or runs beside it, once its
      `state_dict` is put back;
    - drafts the same after that state has been saved and loaded;
    - drafts the same after rounds in which the gate skipped it, or asked for another width;
    - gives in `propose_batch` what it gives in `propose`, and a chain as its trees' first choices;
    - works in the engine, greedy and sampling, with chains and trees.

    The drafter keeps nothing that it learns here.
    """
    if isinstance(prompts, str) or len(prompts) < 2:
        raise SpecdecError("check_drafter needs a list of two or more prompts.")
    drafter.attach(target)
    requests = [Request(prompt, NEW_TOKENS, end_tokens=()) for prompt in prompts]
    trial = Trial(drafter, target, Engine(target, taps=drafter.taps).generate(requests))

    learns = traits_of(drafter).learns
    alone = trial.alone()
    if not (any(alone.values()) or trial.met_static):
        raise trial.fault("proposed nothing, so nothing could be checked", "Give it other prompts.")
    trial.compare(alone, trial.alone(), "when a prompt came again", STATE_ADVICE)
    trial.compare(alone, trial.interleaved(), "beside another sequence", STATE_ADVICE)
    together = trial.together(batched=False) if learns else alone
    trial.compare(
        together, trial.together(batched=True), "in propose_batch", "Match it to propose."
    )
    if not trial.met_static:  # a static tree need not be like the one that a gate may cut
        trial.compare(alone, trial.trees(), "in propose_trees", "List its first choices first.")
    advice = "Take in every row that `commit` reports, and drop what a rejected draft left behind."
    trial.compare(alone, trial.alone(lambda i: WIDTH * (i % SKIPPED == 0)), "after skips", advice)
    trial.compare(
        alone, trial.alone(lambda i: 1 if i % 2 else WIDTH), "after a short draft", advice
    )
    if learns:
        advice = "Load all that `state_dict` gives. Its dicts come back as plain ones."
        trial.compare(trial.resumed(False), trial.resumed(True), "after a resume", advice)

    sampled = Sampling(temperature=0.8, repetition_penalty=1.1)
    nodes = MAX_WIDTH if trial.met_static else 2 * WIDTH
    tree = FixedGate(WIDTH, nodes=nodes if target.takes_trees else 0, beam=2)
    for sampling, gate in [(Sampling(), tree), (sampled, FixedGate(WIDTH))]:
        requests = [replace(request, sampling=sampling) for request in requests]
        with restoring(drafter):
            drafted = Engine(target, drafter, gate, batch_size=1).generate(requests)
        plain = Engine(target).generate(requests)
        if target.exact and [g.tokens for g in plain] != [g.tokens for g in drafted]:
            raise trial.fault("changed the target's output", "Do not touch the target's state.")
    # Only the engine shows a drafter rejected rows, so check that they left nothing behind.
    trial.compare(alone, trial.alone(), "after it ran in the engine", STATE_ADVICE)


class Trial:
    """Asks for a draft at each anchor of some finished answers."""

    def __init__(self, drafter: Drafter, target: Target, answers: Sequence[Generation]) -> None:
        self._drafter, self._target, self._answers = drafter, target, answers
        self._sequences = range(len(answers))
        self._anchors = range(min(len(answer.tokens) for answer in answers) - 1)
        self.met_static = False

    def alone(self, width_at: Callable[[int], int] = lambda _: WIDTH) -> Drafts:
        drafts: Drafts = {}
        for sequence in self._sequences:
            with restoring(self._drafter):
                drafts |= self._follow(sequence, width_at)
        return drafts

    def resumed(self, stored: bool) -> Drafts:
        """The first answer's drafts, after the drafter has learned from every answer.

        With `stored`, its state is first packed and unpacked, as when a run resumes.
        """
        with restoring(self._drafter):
            for sequence in self._sequences:
                self._follow(sequence, lambda _: WIDTH)
            if stored:
                self._drafter.load_state_dict(unpack_state(*pack_state(self._drafter.state_dict())))
            return self._follow(0, lambda _: WIDTH)

    def interleaved(self) -> Drafts:
        """The sequences take turns, each with its own copy of what the drafter has learned."""
        drafter, drafts, forced = self._drafter, {}, []
        learned: dict[int, dict[str, Any]] = {}

        @contextmanager
        def turn_of(sequence: int) -> Iterator[None]:
            with restoring(drafter):
                if sequence in learned:
                    drafter.load_state_dict(learned[sequence])
                yield
                learned[sequence] = copy.deepcopy(drafter.state_dict())

        for sequence in self._sequences:
            with turn_of(sequence):
                forced.append(self._force(sequence))
        for anchor in self._anchors:
            for sequence, teacher in enumerate(forced):
                with turn_of(sequence):
                    drafts[sequence, anchor] = self._propose(teacher, WIDTH)
                    teacher.advance(1)
        return drafts

    def together(self, batched: bool) -> Drafts:
        drafts: Drafts = {}
        with restoring(self._drafter):
            forced = list(map(self._force, self._sequences))
            for anchor in self._anchors:
                if batched:
                    proposed = propose(
                        [teacher.cursor for teacher in forced], [WIDTH] * len(forced)
                    )
                    found = list(map(self._read, proposed, [WIDTH] * len(forced), forced))
                else:
                    found = [self._propose(teacher, WIDTH) for teacher in forced]
                drafts |= {(sequence, anchor): tokens for sequence, tokens in enumerate(found)}
                for teacher in forced:
                    teacher.advance(1)
        return drafts

    def trees(self) -> Drafts:
        drafts, vocab_size = {}, self._target.vocab_size
        with restoring(self._drafter):
            forced = self._force(0)
            for anchor in self._anchors:
                (draft,) = propose([forced.cursor], [WIDTH], [2])
                drafts[0, anchor] = forced.cursor.read(draft, WIDTH, vocab_size).main_path().tokens
                forced.advance(1)
        return drafts

    def compare(self, expected: Drafts, found: Drafts, when: str, advice: str) -> None:
        differing = sum(expected[place] != tokens for place, tokens in found.items())
        if differing > (0 if self._target.kernels.native else NEAR_TIES * len(found)):
            raise self.fault(f"changed {differing} of {len(found)} drafts {when}", advice)

    def fault(self, problem: str, advice: str) -> SpecdecError:
        return SpecdecError(f"The drafter {self._drafter.name} {problem}. {advice}")

    def _force(self, sequence: int) -> TeacherForcing:
        answer = self._answers[sequence]
        tokens, length = answer.prompt_tokens + answer.tokens, len(answer.prompt_tokens)
        return TeacherForcing(self._drafter, self._target, tokens, length, answer.taps)

    def _follow(self, sequence: int, width_at: Callable[[int], int]) -> Drafts:
        forced, drafts = self._force(sequence), {}
        for anchor in self._anchors:
            if width := width_at(anchor):
                tokens = self._propose(forced, width)
                if width == WIDTH:
                    drafts[sequence, anchor] = tokens
            forced.advance(1)
        return drafts

    def _propose(self, forced: TeacherForcing, width: int) -> list[int]:
        """Through `propose` itself, which a drafter with its own `propose_batch` may bypass."""
        return self._read(self._drafter.propose(forced.cursor.catch_up(), width), width, forced)

    def _read(self, draft: object, width: int, forced: TeacherForcing) -> list[int]:
        if not isinstance(draft, Draft):
            raise self.fault(f"returned a {type(draft).__name__}", "Return a specdec.Draft.")
        tokens = np.asarray(draft.tokens)
        if tokens.ndim != 1 or (len(tokens) > width and draft.parents is None):
            raise self.fault(f"gave tokens of shape {tokens.shape}", f"Give {width} at most, flat.")
        ids = range(self._target.vocab_size)
        if len(tokens) and (
            tokens.dtype.kind not in "iu" or any(t not in ids for t in tokens.tolist())
        ):
            raise self.fault(f"proposed {tokens.tolist()}", "Give the target's token ids.")
        for name, given in draft.features.items():
            values = np.asarray(as_floats(given))
            if values.shape != tokens.shape:
                raise self.fault(f"gave {name} in the shape {values.shape}", "Give one a token.")
            if name == "confidence" and not ((values >= 0) & (values <= 1 + 1e-5)).all():
                raise self.fault(f"gave the confidence {values.tolist()}", "Give probabilities.")
        if not forced.is_intact:
            raise self.fault("changed its context's tokens", "Copy them first.")
        tree = forced.cursor.read(draft, MAX_WIDTH, self._target.vocab_size)
        if tree.depth > width:
            raise self.fault(f"gave a tree of depth {tree.depth}", f"Go {width} deep at most.")
        self.met_static |= tree.static or tree.parents is not None
        return tree.with_scratch().tokens
