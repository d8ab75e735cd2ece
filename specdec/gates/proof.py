"""`check_gate`: a proof, by going through every outcome, that a gate leaves the output's law alone.

A round is lossless if its tokens, continued by the target itself, follow the target's law. If that
holds from every state of the gate, it holds for whole outputs. The states are taken from seeded
runs, and each round is then enumerated exactly, on a toy model.
"""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from specdec.engine import Candidate, Gate, Situation
from specdec.engine.gating import Watch, choose, with_hooks
from specdec.engine.proposal import Proposal
from specdec.errors import SpecdecError
from specdec.sampling import Draws, Rule, find_rule
from specdec.sampling.laws import Laws, Luck
from specdec.sampling.rules import KeyedLuck

VOCABULARY, DEPTH = 3, 3
WARM_UPS = (0, 1, 4, 12, 40)  # rounds before each state that is checked
TOLERANCE = 1e-9

T = TypeVar("T")
Text = tuple[int, ...]


def check_gate(gate: Gate, rules: Sequence[str | Rule] = ("match", "ratio", "block")) -> None:
    """Raises SpecdecError unless each rule stays exactly lossless under `gate`, to a depth of 3.

    The engine's way of asking a gate keeps any that follows the interface safe. This also catches
    one that is not repeatable, as one is that reads the clock or keeps state on `self`.
    """
    name, gate = gate.name, with_hooks(gate)
    for rule in map(find_rule, rules):
        if _warm_up(gate, rule, max(WARM_UPS))[1] != _warm_up(gate, rule, max(WARM_UPS))[1]:
            raise SpecdecError(
                f"The gate {name} chose differently when a sequence came again. Keep all that "
                "it learns in the state that `start` returns, and never read the clock."
            )
        for rounds in WARM_UPS:
            if (error := _law_error(gate, rule, _warm_up(gate, rule, rounds)[0])) > TOLERANCE:
                raise SpecdecError(
                    f"Under accept={rule.name}, the gate {name} moves the chance of a text by "
                    f"{error:.2g}. Use only what the gate's methods are given, or a lossless rule."
                )


class ToyPrices:
    def verify(self, rows: int, context: int) -> float:
        return 1 + 0.15 * (rows - 1)

    def draft(self, width: int, context: int, sequences: int = 1) -> float:
        return 0.04 * width


@functools.cache
def _law(model: int, text: Text) -> np.ndarray:
    """The target's (0) or the drafter's (1), which is like it."""
    own = np.random.default_rng([model, len(text), *text]).dirichlet(np.ones(VOCABULARY))
    return (own + _law(0, text)) / 2 if model else own


def _match(p: Laws, q: Laws, draft: Sequence[int], luck: Luck) -> list[int]:
    emitted = [luck.pick(p[0])]
    while emitted == list(draft[: len(emitted)]):
        emitted.append(luck.pick(p[len(emitted)]))
    return emitted


def _draft(gate: Gate, state: Any, rule: Rule, luck: Luck) -> tuple[Text, list[int]]:
    """What is drafted, and the start of it that is verified."""
    limit = min(gate.width, DEPTH)
    (width,) = gate.plan(Situation([Candidate(state, 100, limit)], 0, ToyPrices(), "toy"))
    tokens: Text = ()
    confidence: list[float] = []
    while len(tokens) < min(width, limit):
        if tokens and not gate.goes_on(state, {"confidence": list(confidence)}):
            break
        law = _law(1, tokens)
        tokens += (luck.pick(law),)
        confidence.append(float(law[tokens[-1]]))  # which gives the token away
    proposal = Proposal(list(tokens), {"confidence": confidence})
    return tokens, choose(gate, state, proposal, 0, rule.uses_laws).tokens if width > 0 else []


def _verify(rule: Rule, draft: Sequence[int], luck: Luck) -> Text:
    p, q = ([_law(model, tuple(draft[:i])) for i in range(len(draft) + 1)] for model in (0, 1))
    return tuple((rule.decide or _match)(p, q, draft, luck))


def _warm_up(gate: Gate, rule: Rule, rounds: int) -> tuple[Any, list[object]]:
    state, watch, history = gate.start(), Watch(), list[object]()
    for position in range(rounds):
        luck = KeyedLuck(Draws(0, "proof"), position)
        drafted, kept = _draft(gate, state, rule, luck)
        emitted = _verify(rule, kept, luck)
        if drafted:
            watch.start(gate, state, drafted)
        watch.settle(gate, state, len(kept), len(emitted) - 1, emitted)
        history.append((drafted, kept))
    return state, history


def _law_error(gate: Gate, rule: Rule, state: Any) -> float:
    """The largest error in the chance of any text that is one token longer than a draft can be."""
    drafts: dict[Text, float] = defaultdict(float)
    for chance, (_, kept) in _outcomes(lambda luck: _draft(gate, copy.deepcopy(state), rule, luck)):
        drafts[tuple(kept)] += chance
    emitted: dict[Text, float] = defaultdict(float)
    for draft, drafting in drafts.items():
        for chance, tokens in _outcomes(functools.partial(_verify, rule, draft)):
            emitted[tokens] += drafting * chance

    def error(text: Text) -> float:
        steps = [float(_law(0, text[:i])[token]) for i, token in enumerate(text)]
        found = sum(emitted[text[:i]] * np.prod(steps[i:]) for i in range(1, len(text) + 1))
        return abs(found - np.prod(steps))

    return max(map(error, itertools.product(range(VOCABULARY), repeat=DEPTH + 1)))


class Scripted:
    """Follows a list of choices, takes the first option after them, and notes the others."""

    def __init__(self, script: Text, others: list[Text]) -> None:
        self.chance, self._script, self._others, self._made = 1.0, script, others, 0

    def passes(self, probability: float) -> bool:
        return bool(self.pick(np.array([max(0.0, 1 - probability), min(probability, 1.0)])))

    def pick(self, weights: np.ndarray) -> int:
        if self._made == len(self._script):
            first, *rest = np.flatnonzero(weights).tolist()
            self._others += [(*self._script, option) for option in rest]
            self._script += (first,)
        choice, self._made = self._script[self._made], self._made + 1
        self.chance *= float(weights[choice] / weights.sum())
        return choice


def _outcomes(run: Callable[[Luck], T]) -> Iterator[tuple[float, T]]:
    """Every way that `run` can go, with its chance."""
    scripts: list[Text] = [()]
    while scripts:
        result = run(luck := Scripted(scripts.pop(), scripts))
        yield luck.chance, result
