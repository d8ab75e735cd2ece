"""`check_gate`: a proof, by going through every outcome, that a gate and a rule are lossless.

A round is lossless if its tokens, continued by the target itself, follow the target's distribution.
If that holds from every state of the gate, it holds for whole outputs. The states are taken from
seeded runs, and each round is then enumerated exactly, on a toy model.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from specdec.checks.rule import (
    DEPTH,
    DRAFTER,
    TARGET,
    TOLERANCE,
    TOY_SIZE,
    Case,
    check_rule,
    departure,
    sample_draft,
    toy_probs,
    verify,
)
from specdec.errors import SpecdecError
from specdec.sampling import AcceptRule, Draws, Rng, TreeRule, find_rule
from specdec.sampling.outcomes import outcomes
from specdec.sampling.rules import is_proved
from specdec.sampling.verdicts import KeyedRng
from specdec.speculation import DraftTree, Gate, Speculator, restoring
from specdec.speculation.protocols import GoesOn
from specdec.speculation.speculator import NO_DRAFT, DraftSize
from specdec.speculation.state import pack_state, unpack_state

LOSSLESS = ("match", "ratio", "block", "recursive", "traversal")
TOY_TREE = (-1, 0, -1, 1, 2)  # each node's parent, for a gate that asks for a tree
WARM_UPS = (0, 1, 4, 12, 40)  # rounds before each state that is checked

_target, _drafter = (functools.partial(toy_probs, model) for model in (TARGET, DRAFTER))


def check_gate(gate: Gate, rules: Sequence[str | AcceptRule] = LOSSLESS) -> None:
    """Raises SpecdecError unless each rule stays exactly lossless under `gate`, to a depth of 3.

    A rule of your own is also tried on distributions over 50,000 tokens.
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
        if not is_proved(rule):
            check_rule(rule)
        for rounds in WARM_UPS:
            with restoring(gate):
                (toy := ToySequence(gate, rule)).run(rounds)
                error = _gate_error(toy)
            if error > TOLERANCE:
                raise SpecdecError(
                    f"Under accept={rule.name}, the gate {gate.name} moves the chance of a text by "
                    f"{error:.2g}. Use only what the gate's methods are given."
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
        self._tokens = [position % TOY_SIZE for position in range(self.cache_length + 1)]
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
            emitted = verify(self.rule, _target, draft := self.draft(rng), rng)
            history.append((self._speculator.width(self), draft.tokens, draft.parents))
            self._speculator.settle(self, emitted)
            self._tokens = [*self._tokens[len(emitted) :], *emitted]
            self._entropy = _entropy(_target(emitted[:-1]))
        return history

    def draft(self, rng: Rng) -> DraftTree:
        """What is to be verified."""
        self.rng = rng
        self._speculator.plan([self])
        return self._speculator.draft([self]).get(self, NO_DRAFT)

    def propose(self, width: int, beam: int | None) -> DraftTree:
        draft = DraftTree([], {name: [] for name in ("confidence", *self.gate.needs_features)})
        if beam is not None and isinstance(self.rule, TreeRule):
            tree = sample_draft(_drafter, TOY_TREE, self.rng)
            for token, q in zip(tree.tokens, tree.probs, strict=True):
                _add_features(draft, q, token)
            return replace(tree, features=draft.features).within(width)
        while len(draft.tokens) < width:
            if draft.tokens and self._goes_on and not self._goes_on(copy.deepcopy(draft.features)):
                break
            q = _drafter(tuple(draft.tokens))
            draft.tokens.append(token := self.rng.pick(q))
            _add_features(draft, q, token)
            if self.rule.compares_probs(greedy=False):
                draft.probs.append(q)
        return draft


def _toy_drafts(sizes: Mapping[ToySequence, DraftSize]) -> dict[ToySequence, DraftTree]:
    return {toy: toy.propose(*size) for toy, size in sizes.items()}


def _add_features(draft: DraftTree, q: np.ndarray, token: int) -> None:
    for name, values in draft.features.items():  # all but the entropy give the token away
        values.append(_entropy(q) if name == "entropy" else float(q[token]))


def _entropy(p: np.ndarray) -> float:
    return float(-p @ np.log(p))


def _choices(gate: Gate, rule: AcceptRule, stored: bool) -> list[object]:
    """The gate's choices over two sequences. `stored` saves and reloads its state between them."""
    with restoring(gate):
        history = ToySequence(gate, rule).run(max(WARM_UPS))
        if stored:
            gate.load_state_dict(unpack_state(*pack_state(gate.state_dict())))
        return history + ToySequence(gate, rule).run(max(WARM_UPS))


def _gate_error(toy: ToySequence) -> float:
    def draft(rng: Rng) -> DraftTree:
        with restoring(toy.gate):
            return copy.deepcopy(toy, {id(toy.gate): toy.gate, id(toy.rule): toy.rule}).draft(rng)

    return departure(toy.rule, Case(_target, list(outcomes(draft))))
