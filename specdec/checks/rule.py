"""Whether a rule is lossless, by going through every outcome of a round.

It is if each token that it emits, given those before it, follows the target's distribution. A toy
of three tokens tries every draft. Targets of a real size then show what the toy cannot, such as a
rule that cuts a tail or trusts a long draft.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from specdec.errors import SpecdecError
from specdec.sampling import AcceptRule, Rng, TreeRule
from specdec.sampling.outcomes import LumpingRng, ScriptedRng, outcomes
from specdec.sampling.verdicts import apply_rule
from specdec.speculation import DraftTree

TOY_SIZE, DEPTH = 3, 3
TOLERANCE = 1e-9
TREES = (  # each node's parent
    (-1, -1, -1),
    (-1, -1, 0, 0, 1, 1),
    (-1, -1, 0, 1, 2, 3),
    (-1, 0, 0, 1, 2),
    (-1, 0, 1, 1),
)
REAL_SIZE, LONG_DRAFT = 50_000, 12
REAL_TOLERANCE = 1e-6  # the engine's float32 rounds a real distribution by as much
SMALL_SIZE = 256  # for a rule whose every pick must be gone through
OFFERED = 64  # tokens that a drafter of a real size may draw, from all over the vocabulary
SIBLINGS = 6  # likewise, for a tree
FALLS = ((50, 1.2), (1, 1.5), (1, 7.0))  # p is (rank + shift) ** -power: flat, usual, and sure
TARGET, DRAFTER, FILTERED = range(3)  # the toy's models

Tokens = tuple[int, ...]
Model = Callable[[Tokens], np.ndarray]  # the distribution after a text


class Case(NamedTuple):
    target: Model
    drafts: Sequence[tuple[float, DraftTree]]  # each with its probability


def check_rule(rule: AcceptRule) -> None:
    """Raises SpecdecError if it moves the target's distribution, or its greedy text."""
    toy_cases = list(_toy_cases(takes_trees := isinstance(rule, TreeRule)))
    if (error := max(departure(rule, case) for case in toy_cases)) > TOLERANCE:
        raise _lossy(rule, error, TOY_SIZE)
    real_cases = list(_real_cases(REAL_SIZE, takes_trees))
    for place, case in enumerate(real_cases):
        if (error := departure(rule, case, heavy=True)) <= REAL_TOLERANCE:
            continue
        if math.isclose(error, departure(rule, case, heavy=False)):
            raise _lossy(rule, error, REAL_SIZE)
        # The rule looks at what it picks, so no token can stand in for others.
        if (
            error := departure(rule, list(_real_cases(SMALL_SIZE, takes_trees))[place])
        ) > REAL_TOLERANCE:
            raise _lossy(rule, error, SMALL_SIZE)
    if rule.when_greedy and not all(_keeps_greedy_text(rule, c) for c in toy_cases + real_cases):
        raise SpecdecError(
            f"The rule {rule.name} changes the text at temperature 0. Set its `lossy`, or "
            "leave out `when_greedy`."
        )


def departure(rule: AcceptRule, case: Case, heavy: bool | None = None) -> float:
    """The total variation from the target, summed over a round's tokens. `heavy` is for a
    `LumpingRng`, and None goes through every token."""
    size = len(case.target(()))
    following: dict[Tokens, np.ndarray] = defaultdict(lambda: np.zeros(size))  # by emitted start

    def run(draft: DraftTree, rng: ScriptedRng) -> tuple[Tokens, np.ndarray | None]:
        emitted = verify(rule, case.target, draft, rng)
        return emitted, rng.stand_ins.get(emitted[-1])

    for drafting, draft in case.drafts:
        lumping = functools.partial(LumpingRng, named=draft.tokens, heavy=bool(heavy))
        make_rng = ScriptedRng if heavy is None else lumping
        for prob, (emitted, spread) in outcomes(functools.partial(run, draft), False, make_rng):
            for place, token in enumerate(emitted if spread is None else emitted[:-1]):
                following[emitted[:place]][token] += drafting * prob
            if spread is not None:
                following[emitted[:-1]][: len(spread)] += drafting * prob * spread
    return sum(
        float(np.abs(mass - mass.sum() * case.target(text)).sum()) / 2
        for text, mass in following.items()
    )


def verify(rule: AcceptRule, target: Model, draft: DraftTree, rng: Rng) -> Tokens:
    """A round's tokens, as the engine would emit them."""
    p = np.array([target(path) for path in [(), *draft.paths()]])
    if not draft.tokens:  # the engine asks no rule
        return (rng.pick(p[0]),)
    return tuple(apply_rule(rule, p, draft.tokens, draft.parents, draft.probs, rng)[0])


def sample_draft(drafter: Model, parents: Sequence[int], rng: Rng) -> DraftTree:
    """A draft of that shape. Siblings are drawn without replacement."""
    draft, paths = DraftTree([], {}, []), {-1: Tokens()}
    for node, parent in enumerate(parents):
        q = drafter(paths[parent])
        left = q.copy()
        left[[draft.tokens[other] for other in range(node) if parents[other] == parent]] = 0
        draft.tokens.append(token := rng.pick(left))
        draft.probs.append(q)
        paths[node] = (*paths[parent], token)
    draft.parents = list(parents)
    draft.parents = draft.parents if draft.branches else None
    return draft


@functools.cache
def toy_probs(model: int, text: Tokens) -> np.ndarray:
    """The drafter is like the target. The filtered target lacks a token, as under top-k."""
    probs = np.random.default_rng([model, len(text), *text]).dirichlet(np.ones(TOY_SIZE))
    if model == FILTERED:
        probs[probs.argmin()] = 0
    return (probs + toy_probs(TARGET, text)) / 2 if model == DRAFTER else probs / probs.sum()


def _toy_cases(takes_trees: bool) -> Iterator[Case]:
    """Sampled drafts, and certain ones, as a lookup gives: every chain, and some of each tree."""
    for parents in [range(-1, DEPTH - 1), *(TREES if takes_trees else ())]:
        drafts = _all_drafts(functools.partial(toy_probs, DRAFTER), parents)
        certain = drafts[:: len(drafts) // TOY_SIZE**DEPTH or 1]
        for model in (TARGET, FILTERED):
            target = functools.partial(toy_probs, model)
            yield Case(target, drafts)
            yield from (_certain(target, draft.tokens, draft.parents) for _, draft in certain)


def _real_cases(size: int, takes_trees: bool) -> Iterator[Case]:
    """Each target's tokens are ranked in a random order, which is the same after every text."""
    by_rank = np.random.default_rng(0).permutation(size)
    best = int(by_rank[0])
    for shift, power in FALLS:
        p = np.empty(size)
        p[by_rank] = (np.arange(size) + float(shift)) ** -power
        target = _always(p)
        yield _certain(target, [best] * LONG_DRAFT)
        for token in by_rank[[1, 10, size // 50, size - 1]].tolist():
            yield _certain(target, [token, best])
        yield Case(target, _all_drafts(_drafter_of(p, by_rank[_spread_ranks(size, OFFERED)]), [-1]))
        if takes_trees:
            siblings = by_rank[_spread_ranks(size, SIBLINGS)]
            yield _certain(target, siblings.tolist(), [-1] * SIBLINGS)
            yield Case(target, _all_drafts(_drafter_of(p, siblings), [-1, -1]))


def _drafter_of(p: np.ndarray, offered: np.ndarray) -> Model:
    """It is flatter than the target, and uneven, on only the `offered` tokens."""
    q = np.zeros_like(p)
    q[offered] = np.sqrt(p[offered]) * np.random.default_rng(1).uniform(0.1, 1, len(offered))
    return _always(q)


def _spread_ranks(size: int, count: int) -> np.ndarray:
    """Distinct ranks from the first to the last, ever further apart."""
    return np.arange(count) + np.geomspace(1, size - count + 1, count).astype(int) - 1


def _always(weights: np.ndarray) -> Model:
    probs = weights / weights.sum()
    return lambda text: probs


def _all_drafts(drafter: Model, parents: Iterable[int]) -> list[tuple[float, DraftTree]]:
    return list(outcomes(functools.partial(sample_draft, drafter, list(parents))))


def _certain(target: Model, tokens: list[int], parents: list[int] | None = None) -> Case:
    return Case(target, [(1.0, DraftTree(tokens, {}, parents))])


def _keeps_greedy_text(rule: AcceptRule, case: Case) -> bool:
    return all(
        token == case.target(emitted[:place]).argmax()
        for _, draft in case.drafts
        if not draft.probs  # no token is sampled at temperature 0
        for _, emitted in outcomes(functools.partial(verify, rule, case.target, draft), True)
        for place, token in enumerate(emitted)
    )


def _lossy(rule: AcceptRule, error: float, size: int) -> SpecdecError:
    advice = "" if rule.lossy else " Correct it, or give it `lossy = True`."
    return SpecdecError(
        f"accept={rule.name} moves the chance of a text by {error:.2g}, on a vocabulary of "
        f"{size:,} tokens.{advice}"
    )
