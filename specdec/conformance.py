"""`check_drafter`: does a drafter keep its side of the contract?

A faulty drafter still gives the right text, only more slowly, so its faults are easy to miss.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from specdec.engine import Decoder, Draft, Drafter, Request
from specdec.engine.drafter import as_floats, read_draft
from specdec.errors import SpecdecError
from specdec.gates import FixedGate
from specdec.learned.batch import Example
from specdec.sampling import Sampling
from specdec.target import Prompt, Target
from specdec.training.answers import answer_groups
from specdec.training.rehearsal import Rehearsal

PROMPTS = ("Count from one to ten and from one to ten again", "What is a cat and what is a dog")
NEW_TOKENS, WIDTH, SKIPPED = 24, 4, 3
NEAR_TIES = 0.25  # the share of drafts that may differ where rounding depends on the row count
STATE_ADVICE = "Keep all that belongs to a sequence in the state that `start` returns."

Drafts = dict[tuple[int, int], list[int]]  # by (sequence, anchor)


def check_drafter(drafter: Drafter, target: Target, prompts: Sequence[Prompt] = PROMPTS) -> None:
    """Raises SpecdecError, with the rule that was broken, unless the drafter:

    - proposes at most `width` of the target's ids, with a value of each feature for each;
    - leaves the context's tokens alone;
    - drafts the same for a sequence whatever came before it, or runs beside it;
    - drafts the same after rounds in which the gate skipped it, or asked for another width;
    - gives in `propose_batch`, and as its trees' first choices, what it gives in `propose`;
    - works in the engine, greedy and sampling.
    """
    if isinstance(prompts, str) or len(prompts) < 2:
        raise SpecdecError("check_drafter needs a list of two or more prompts.")
    drafter.attach(target)
    request = Request([], NEW_TOKENS, end_tokens=())
    labelled = [("", prompt) for prompt in prompts]
    (examples,) = answer_groups(target, [labelled], drafter.taps, request, len(prompts))
    trial = Trial(drafter, target, examples)

    alone = trial.alone()
    if not any(alone.values()):
        raise trial.fault("proposed nothing, so nothing could be checked", "Give it other prompts.")
    trial.compare(alone, trial.alone(), "when a prompt came again", STATE_ADVICE)
    trial.compare(alone, trial.together(batched=False), "beside another sequence", STATE_ADVICE)
    trial.compare(alone, trial.together(batched=True), "in propose_batch", "Match it to propose.")
    trial.compare(alone, trial.trees(), "in propose_trees", "List its first choices first.")
    advice = "Take in every row that `commit` reports, and drop what a rejected draft left behind."
    trial.compare(alone, trial.alone(lambda i: WIDTH * (i % SKIPPED == 0)), "after skips", advice)
    trial.compare(
        alone, trial.alone(lambda i: 1 if i % 2 else WIDTH), "after a short draft", advice
    )

    for sampling in (Sampling(), Sampling(temperature=0.8, repetition_penalty=1.1)):
        requests = [replace(request, prompt=target.encode(p), sampling=sampling) for p in prompts]
        plain = Decoder(target).generate(requests)
        drafted = Decoder(target, drafter, FixedGate(WIDTH)).generate(requests)
        if target.exact and [g.tokens for g in plain] != [g.tokens for g in drafted]:
            raise trial.fault("changed the target's output", "Do not touch the target's state.")


class Trial:
    """Asks for a draft at each anchor of some finished answers."""

    def __init__(self, drafter: Drafter, target: Target, examples: Sequence[Example]) -> None:
        self._drafter, self._target, self._examples = drafter, target, examples
        self._anchors = range(min(len(e.tokens) - e.prompt_length for e in examples) - 1)

    def alone(self, width_at: Callable[[int], int] = lambda _: WIDTH) -> Drafts:
        drafts = {}
        for sequence, example in enumerate(self._examples):
            rehearsal = Rehearsal(self._drafter, self._target, example)
            for anchor in self._anchors:
                if width := width_at(anchor):
                    draft = self._drafter.propose(rehearsal.catch_up(), width)
                    tokens = self._read(draft, width, rehearsal)
                    if width == WIDTH:
                        drafts[sequence, anchor] = tokens
                rehearsal.advance(1)
        return drafts

    def together(self, batched: bool) -> Drafts:
        drafter, drafts = self._drafter, {}
        rehearsals = [Rehearsal(drafter, self._target, example) for example in self._examples]
        for anchor in self._anchors:
            states = [rehearsal.catch_up() for rehearsal in rehearsals]
            proposed = (
                drafter.propose_batch(states, [WIDTH] * len(states))
                if batched
                else [drafter.propose(state, WIDTH) for state in states]
            )
            if len(proposed) != len(states):
                raise self.fault("left a sequence out in propose_batch", "Return a Draft for each.")
            for sequence, (rehearsal, draft) in enumerate(zip(rehearsals, proposed, strict=True)):
                drafts[sequence, anchor] = self._read(draft, WIDTH, rehearsal)
                rehearsal.advance(1)
        return drafts

    def trees(self) -> Drafts:
        drafter, drafts = self._drafter, {}
        rehearsal = Rehearsal(drafter, self._target, self._examples[0])
        for anchor in self._anchors:
            (draft,) = drafter.propose_trees([rehearsal.catch_up()], [WIDTH], [2])
            drafts[0, anchor] = read_draft(draft, WIDTH, self._target.vocab_size).spine().tokens
            rehearsal.advance(1)
        return drafts

    def compare(self, expected: Drafts, found: Drafts, when: str, advice: str) -> None:
        differing = sum(expected[place] != tokens for place, tokens in found.items())
        if differing > (0 if self._target.kernels.exact else NEAR_TIES * len(found)):
            raise self.fault(f"changed {differing} of {len(found)} drafts {when}", advice)

    def fault(self, problem: str, advice: str) -> SpecdecError:
        return SpecdecError(f"The drafter {self._drafter.name} {problem}. {advice}")

    def _read(self, draft: object, width: int, rehearsal: Rehearsal) -> list[int]:
        if not isinstance(draft, Draft):
            raise self.fault(f"returned a {type(draft).__name__}", "Return a specdec.Draft.")
        mx.eval(draft.tokens, dict(draft.features))
        tokens = np.asarray(draft.tokens)
        if tokens.ndim != 1 or len(tokens) > width:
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
        if not rehearsal.is_intact:
            raise self.fault("changed its context's tokens", "Copy them first.")
        return list(tokens.tolist())
