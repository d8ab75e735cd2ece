"""Acceptance rules: which tokens a verify pass emits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from specdec.errors import SpecdecError
from specdec.sampling import laws
from specdec.sampling.keys import Draws
from specdec.sampling.sampler import Sampler


class Verdict(Protocol):
    work: Any  # what the engine must evaluate before it iterates
    notes: dict[str, float]

    def __iter__(self) -> Iterator[int]:
        """The accepted draft tokens, then one more."""


@dataclass(frozen=True)
class Rule:
    name: str
    decide: laws.LawRule | None = None  # None matches draws
    lossy: bool = False

    @property
    def uses_laws(self) -> bool:
        return self.decide is not None

    def judge(
        self,
        sampler: Sampler,
        logits: mx.array,
        tokens: Sequence[int],
        draft: Sequence[int],
        parents: Sequence[int] | None,
        draft_laws: Sequence[mx.array],
    ) -> Verdict:
        """`logits` has a row for the last of `tokens`, and one for each draft token."""
        if self.decide is None or sampler.is_greedy or not draft:  # there the rules all agree
            return Match(sampler, logits, tokens, draft, parents)
        return Comparison(self.decide, sampler, logits, tokens, draft, draft_laws)


class Match:
    """The target draws every position itself; a draft token stands if it equals that draw.

    Every emitted token is the target's own, so the text for a seed does not depend on the drafter.
    """

    def __init__(
        self,
        sampler: Sampler,
        logits: mx.array,
        tokens: Sequence[int],
        draft: Sequence[int],
        parents: Sequence[int] | None,
    ) -> None:
        self._sampler, self._history = sampler, list(tokens) if sampler.processors else []
        children = zip(parents or range(-1, len(draft) - 1), draft, strict=True)
        self._rows = {(parent + 1, token): row for row, (parent, token) in enumerate(children, 1)}
        self.notes: dict[str, float] = {}
        if sampler.processors:
            self.work = logits
        elif parents:
            self.work = sampler.draw_tree(logits, tokens, draft, parents)
        else:
            self.work = sampler.draw(logits, tokens, draft)

    def __iter__(self) -> Iterator[int]:
        drawn = None if self._sampler.processors else np.asarray(self.work).tolist()
        row: int | None = 0
        while row is not None:
            # Processors may keep state, so they go a row at a time and never see a rejected one.
            if drawn is None:
                token = self._sampler.draw_processed(self.work[row : row + 1], self._history)
                self._history.append(token)
            else:
                token = drawn[row]
            yield token
            row = self._rows.get((row, token))


class Comparison:
    """Applies a rule of laws.py. A draft token with no known law counts as a certain choice."""

    def __init__(
        self,
        decide: laws.LawRule,
        sampler: Sampler,
        logits: mx.array,
        tokens: Sequence[int],
        draft: Sequence[int],
        draft_laws: Sequence[mx.array],
    ) -> None:
        self._decide, self._draft = decide, draft
        self._luck = KeyedLuck(sampler.draws, len(tokens))
        self.work = [sampler.law(logits, tokens, draft), *draft_laws]
        self.notes: dict[str, float] = {}

    def __iter__(self) -> Iterator[int]:
        p, *given = map(np.asarray, self.work)
        q = np.zeros_like(p[1:])
        if not given:
            q[np.arange(len(q)), self._draft] = 1
        for row, law in zip(q, given, strict=False):  # a drafter's vocabulary may be the shorter
            row[: len(law)] = law
        emitted = self._decide(p, q, self._draft, self._luck)
        if self._decide is laws.typical:
            self.notes["departure"] = sum(map(laws.typical_departure, p[: len(emitted)], q))
        return iter(emitted)


class KeyedLuck:
    def __init__(self, draws: Draws, position: int) -> None:
        self._draws, self._position, self._used = draws, position, 0

    def passes(self, probability: float) -> bool:
        return self._uniform() < probability

    def pick(self, weights: np.ndarray) -> int:
        tokens = np.flatnonzero(weights)
        sums = np.cumsum(weights[tokens], dtype=np.float64)
        return int(tokens[np.searchsorted(sums, self._uniform() * sums[-1])])

    def _uniform(self) -> float:
        self._used += 1
        return self._draws.uniform(self._position, f"accept {self._used}")


RULES = {
    "match": Rule("match"),
    "ratio": Rule("ratio", laws.ratio),
    "block": Rule("block", laws.block),
    "typical": Rule("typical", laws.typical, lossy=True),
}


def find_rule(name: str | Rule) -> Rule:
    if isinstance(name, Rule):
        return name
    if name not in RULES:
        raise SpecdecError(f"Unknown acceptance rule {name!r}. Choose from: {', '.join(RULES)}.")
    return RULES[name]
