"""`check_gate`: a proof, by going through every outcome, that a gate and a rule are lossless.

A round is lossless if its tokens, continued by the target itself, follow the target's distribution.
If that holds from every state of the gate, it holds for whole outputs. The states are taken from
seeded runs, and each round is then enumerated exactly, on a toy model.
"""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from specdec.errors import SpecdecError
from specdec.sampling import AcceptRule, Draws, Rng, find_rule
from specdec.sampling.outcomes import outcomes
from specdec.sampling.verdicts import KeyedRng, apply_rule
from specdec.speculation import DraftTree, Gate, Speculator, restoring
from specdec.speculation.protocols import GoesOn
from specdec.speculation.speculator import NO_DRAFT, DraftSize
from specdec.speculation.state import pack_state, unpack_state

VOCABULARY, DEPTH = 3, 3
WARM_UPS = (0, 1, 4, 12, 40)  # rounds before each state that is checked
TOLERANCE = 1e-9
TARGET, DRAFTER, FILTERED = range(3)  # the toy's models

Tokens = tuple[int, ...]


def check_gate(gate: Gate, rules: Sequence[str | AcceptRule] = ("match", "ratio", "block")) -> None:
    """Raises SpecdecError unless each rule stays exactly lossless under `gate`, to a depth of 3.

    The engine's way of asking a gate keeps any that follows the interface safe. This also catches
    one that is not repeatable, as one is that reads the clock, or keeps on `self` what its
    `state_dict` leaves out. The gate keeps nothing that it learns here.
    """
    if not isinstance(gate, Gate) or isinstance(rules, str | AcceptRule):
        raise SpecdecError("Give check_gate a specdec.Gate object, and any rules as a list.")
    for rule in map(find_rule, rules):
        first = _choices(gate, rule, stored=False)
        if first != _choices(gate, rule, stored=False):
            raise SpecdecError(
                f"The gate {gate.name} chose differently when a sequence came again. Keep all that "
                "it learns in the state that `start` returns, or in `state_dict` and "
                "`load_state_dict`, and never read the clock."
            )
        if first != _choices(gate, rule, stored=True):
            raise SpecdecError(
                f"The gate {gate.name} chose differently after a resume. "
                "Load all that `state_dict` gives. Its dicts come back as plain ones."
            )
        if (error := _rule_error(rule)) > TOLERANCE:
            advice = "" if rule.lossy else " Correct it, or give it `lossy = True`."
            raise SpecdecError(
                f"accept={rule.name} moves the chance of a text by {error:.2g}.{advice}"
            )
        for rounds in WARM_UPS:
            with restoring(gate):
                (toy := ToySequence(gate, rule)).run(rounds)
                error = _gate_error(toy)
            if error > TOLERANCE:
                raise SpecdecError(
                    f"Under accept={rule.name}, the gate {gate.name} moves the chance of a text by "
                    f"{error:.2g}. Use only what the gate's methods are given."
                )
        if rule.when_greedy and not _keeps_greedy_text(rule):
            raise SpecdecError(
                f"The rule {rule.name} changes the text at temperature 0. Set its `lossy`, or "
                "leave out `when_greedy`."
            )


class ToyPrices:
    whole_rounds = False

    def verify(self, rows: int, context: int) -> float:
        return 1 + 0.15 * (rows - 1)

    def draft(self, width: int, context: int, sequences: int = 1) -> float:
        return 0.04 * width

    def catch_up(self, rows: int) -> float:
        return 0.001 * rows


class ToySequence:
    """Every round starts from the same distributions, whatever the text so far."""

    cache_length = 100
    max_width = DEPTH
    chains_only = ""
    rng: Rng  # `draft` sets it for each round

    def __init__(self, gate: Gate, rule: AcceptRule) -> None:
        self.gate, self.rule, self._entropy = gate, rule, 1.0
        self._tokens = [position % VOCABULARY for position in range(self.cache_length + 1)]
        self._speculator = Speculator(gate, _toy_drafts, "toy", ToyPrices())
        self._goes_on: GoesOn | None = self._speculator.start(self)

    def read_tokens(self) -> list[int]:
        return self._tokens

    def read_entropy(self) -> float:
        return self._entropy

    def fail(self, error: BaseException) -> None:
        raise error

    def run(self, rounds: int) -> list[object]:
        history: list[object] = []
        for position in range(rounds):
            rng = KeyedRng(Draws(0, "proof"), position)
            emitted = _verify(self.rule, draft := self.draft(rng), rng)
            history.append((self._speculator.width(self), draft))
            self._speculator.settle(self, emitted)
            self._tokens = [*self._tokens[len(emitted) :], *emitted]
            self._entropy = _entropy(_probs(TARGET, emitted[:-1]))
        return history

    def draft(self, rng: Rng) -> Tokens:
        """What is to be verified."""
        self.rng = rng
        self._speculator.plan([self])
        return tuple(self._speculator.draft([self]).get(self, NO_DRAFT).tokens)

    def propose(self, width: int) -> DraftTree:
        draft = DraftTree([], {name: [] for name in ("confidence", *self.gate.needs_features)})
        while len(draft.tokens) < width:
            if draft.tokens and self._goes_on and not self._goes_on(copy.deepcopy(draft.features)):
                break
            q = _probs(DRAFTER, tuple(draft.tokens))
            draft.tokens.append(token := self.rng.pick(q))
            for name, values in draft.features.items():  # all but the entropy give the token away
                values.append(_entropy(q) if name == "entropy" else float(q[token]))
            if self.rule.compares_probs(greedy=False):
                draft.probs.append(q)
        return draft


def _toy_drafts(sizes: Mapping[ToySequence, DraftSize]) -> dict[ToySequence, DraftTree]:
    return {toy: toy.propose(size.width) for toy, size in sizes.items()}


@functools.cache
def _probs(model: int, text: Tokens) -> np.ndarray:
    """The drafter is like the target. The filtered target lacks a token, as under top-k."""
    probs = np.random.default_rng([model, len(text), *text]).dirichlet(np.ones(VOCABULARY))
    if model == FILTERED:
        probs[probs.argmin()] = 0
    return (probs + _probs(TARGET, text)) / 2 if model == DRAFTER else probs / probs.sum()


def _entropy(p: np.ndarray) -> float:
    return float(-p @ np.log(p))


def _verify(
    rule: AcceptRule, draft: Tokens, rng: Rng, target: int = TARGET, certain: bool = False
) -> Tokens:
    """A `certain` draft is one that was not sampled, as a lookup's is."""
    texts = [draft[:i] for i in range(len(draft) + 1)]
    p, q = (np.array([_probs(model, text) for text in texts]) for model in (target, DRAFTER))
    if not draft:  # the engine asks no rule
        return (rng.pick(p[0]),)
    q = np.eye(VOCABULARY)[list(draft)] if certain else q[:-1]
    return tuple(apply_rule(rule, p, q, draft, rng))


def _choices(gate: Gate, rule: AcceptRule, stored: bool) -> list[object]:
    """The gate's choices over two sequences. `stored` saves and reloads its state between them."""
    with restoring(gate):
        history = ToySequence(gate, rule).run(max(WARM_UPS))
        if stored:
            gate.load_state_dict(unpack_state(*pack_state(gate.state_dict())))
        return history + ToySequence(gate, rule).run(max(WARM_UPS))


def _gate_error(toy: ToySequence) -> float:
    def draft(rng: Rng) -> Tokens:
        with restoring(toy.gate):
            return copy.deepcopy(toy, {id(toy.gate): toy.gate, id(toy.rule): toy.rule}).draft(rng)

    drafts: dict[Tokens, float] = defaultdict(float)
    for prob, kept in outcomes(draft):
        drafts[kept] += prob
    return _error(toy.rule, drafts)


def _rule_error(rule: AcceptRule) -> float:
    """The worst error over sampled and certain drafts, on targets with and without zeros."""
    drafts = list(itertools.product(range(VOCABULARY), repeat=DEPTH))
    sampled = {draft: _chance(DRAFTER, draft) for draft in drafts}
    cases = [(sampled, False), *(({draft: 1.0}, True) for draft in drafts)]
    return max(
        _error(rule, draft_probs, t, certain)
        for draft_probs, certain in cases
        for t in (TARGET, FILTERED)
    )


def _error(
    rule: AcceptRule, drafts: Mapping[Tokens, float], target: int = TARGET, certain: bool = False
) -> float:
    """The largest error in the probability of any text of `DEPTH + 1` tokens."""
    emitted: dict[Tokens, float] = defaultdict(float)
    for draft, drafting in drafts.items():
        verify = functools.partial(_verify, rule, draft, target=target, certain=certain)
        for prob, tokens in outcomes(verify):
            emitted[tokens] += drafting * prob

    def error(text: Tokens) -> float:
        ends = range(1, len(text) + 1)
        found = sum(emitted[text[:end]] * _chance(target, text, end) for end in ends)
        return abs(found - _chance(target, text))

    return max(map(error, itertools.product(range(VOCABULARY), repeat=DEPTH + 1)))


@functools.cache
def _chance(model: int, text: Tokens, given: int = 0) -> float:
    """The model's probability of `text`, given its first `given` tokens."""
    return math.prod(float(_probs(model, text[:i])[text[i]]) for i in range(given, len(text)))


def _keeps_greedy_text(rule: AcceptRule) -> bool:
    return all(
        token == _probs(TARGET, emitted[:i]).argmax()
        for draft in itertools.product(range(VOCABULARY), repeat=DEPTH)
        for _, emitted in outcomes(functools.partial(_verify, rule, draft, certain=True), True)
        for i, token in enumerate(emitted)
    )
