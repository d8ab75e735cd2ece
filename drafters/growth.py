"""A draft that grows a depth at a time from a head's logits: as a chain, or as a tree.

A drafter's loop is the same for both. It scores the `tips`, calls `add`, and asks `goes_on`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from specdec import Draft, DraftContext
from specdec.learned import Head

CHOICES = 4  # children of each node that is continued


class Chain:
    """Stays lazy, unless the gate wants to be asked between the steps."""

    parents = None  # of the tips' rows among a cache's pending ones

    def __init__(self, context: DraftContext, limit: int) -> None:
        self.context, self.limit = context, limit
        self._tokens: list[mx.array] = []
        self._confidence: list[mx.array] = []

    @property
    def depth(self) -> int:
        return len(self._tokens)

    @property
    def tips(self) -> mx.array:
        """The tokens that the next depth follows."""
        return self._tokens[-1] if self._tokens else mx.array([self.context.tokens[-1]], mx.int32)

    def carry(self, x: mx.array) -> mx.array:
        """From a row for each of the last tips, a row for each of the new ones."""
        return x

    def add(
        self,
        head: Head,
        logits: mx.array,
        ids: mx.array | None = None,
        sure: mx.array | None = None,
    ) -> None:
        """`logits` has a row for each tip. `sure` replaces the first choices' probabilities."""
        token, confidence = head.draw(logits, self.context, self._tokens, ids)
        self._tokens.append(token)
        self._confidence.append(confidence if sure is None else sure)

    def goes_on(self) -> bool:
        ask = self.context.goes_on
        if self.depth >= self.limit:
            return False
        if ask is None:
            mx.async_eval(self._tokens[-1])  # the device works while the next step is built
            return True
        mx.eval(self._tokens[-1], self._confidence[-1])
        return ask({"confidence": [float(value) for value in self._confidence]})

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        """Of the tips that were fed, in that order, those that spell the start of `tokens`."""
        pairs = list(zip(self._tokens[:-1], tokens, strict=False))
        return list(range(next((i for i, (a, b) in enumerate(pairs) if int(a) != b), len(pairs))))

    def draft(self) -> Draft:
        if not self._tokens:
            return Draft()
        confidence = {"confidence": mx.concatenate(self._confidence)}
        return Draft(mx.concatenate(self._tokens), confidence, drawn=True)


class Tree:
    """Continues the chain of first choices, and beside it the likeliest other nodes of a depth."""

    def __init__(self, context: DraftContext, limit: int, beam: int) -> None:
        self.context, self.limit, self._beam, self.depth = context, limit, beam, 0
        self._tokens: list[int] = []
        self._confidence: list[float] = []
        self._parents: list[int] = []
        self._reach, self._tips, self._spine = {-1: 1.0}, [-1], list[float]()
        self._fed: list[int] = []  # nodes, in the order of their rows
        self._sources = [0]

    @property
    def tips(self) -> mx.array:
        tokens = (
            [self._tokens[tip] for tip in self._tips] if self.depth else self.context.tokens[-1:]
        )
        return mx.array(list(tokens), mx.int32)

    @property
    def parents(self) -> list[int]:
        return [self._row(self._parents[tip]) for tip in self._tips]

    def carry(self, x: mx.array) -> mx.array:
        return x if len(x) == len(self._sources) == 1 else x[mx.array(self._sources)]

    def add(
        self,
        head: Head,
        logits: mx.array,
        ids: mx.array | None = None,
        sure: mx.array | None = None,
    ) -> None:
        self._fed += self._tips if self.depth else []
        paths = [self._path(tip) for tip in self._tips]
        first, sources = len(self._tokens), []
        for source, choices in enumerate(head.best(logits, self.context, paths, CHOICES, ids)):
            if sure is not None:  # the others share what it leaves
                own = float(sure[source])
                share = min((1 - own) / max(1 - choices[0][1], 1e-6), own / choices[0][1])
                choices = [(choices[0][0], own), *((t, p * share) for t, p in choices[1:])]
            for token, chance in choices:
                self._reach[len(self._tokens)] = self._reach[self._tips[source]] * chance
                self._tokens.append(token)
                self._confidence.append(chance)
                self._parents.append(self._tips[source])
                sources.append(source)
        others = sorted(range(first + 1, len(self._tokens)), key=lambda node: -self._reach[node])
        self._tips = [first, *others[: self._beam - 1]]
        self._sources = [sources[tip - first] for tip in self._tips]
        self._spine.append(self._confidence[first])
        self.depth += 1

    def goes_on(self) -> bool:
        ask = self.context.goes_on
        return self.depth < self.limit and (ask is None or ask({"confidence": list(self._spine)}))

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        paths = map(self._path, self._fed)
        return [row for row, path in enumerate(paths) if path == list(tokens[: len(path)])]

    def draft(self) -> Draft:
        return Draft(self._tokens, {"confidence": self._confidence}, self._parents)

    def _row(self, node: int) -> int:
        return -1 if node < 0 else self._fed.index(node)

    def _path(self, node: int) -> list[int]:
        return [] if node < 0 else [*self._path(self._parents[node]), self._tokens[node]]


Growth = Chain | Tree


class Grows(ABC):
    """Gives a drafter all three ways to propose. Its states need a `context`."""

    @abstractmethod
    def _grow(self, states: Sequence[Any], growths: Sequence[Growth]) -> list[Draft]: ...

    def propose(self, state: Any, width: int) -> Draft:
        return self.propose_batch([state], [width])[0]

    def propose_batch(self, states: Sequence[Any], widths: Sequence[int]) -> list[Draft]:
        return self._grow(states, list(map(Chain, (s.context for s in states), widths)))

    def propose_trees(
        self, states: Sequence[Any], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        if type(self).propose_batch is not Grows.propose_batch:  # a subclass's own drafts
            return self.propose_batch(states, depths)
        return self._grow(states, list(map(Tree, (s.context for s in states), depths, beams)))
