"""Builds a draft a depth at a time from a head's logits: as a chain, or as a tree."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from specdec.learned.head import Head
from specdec.speculation import Draft, DraftContext
from specdec.speculation.draft import first_choices


class DraftBuilder(ABC):
    """One sequence's draft. Score its `tips`, `add` the logits, and repeat while it `goes_on`."""

    def __init__(self, context: DraftContext, limit: int) -> None:
        self.context = context
        self.limit = limit  # the greatest depth, which a drafter may lower
        self.beam = 1  # the tips at each depth, which a drafter may lower too
        self.children = 1  # each tip gets so many at the next `add`; a tree's may be changed
        self.depth = 0  # calls of `add` so far
        self.given: Draft | None = None
        self._wants_entropy = "entropy" in context.features

    @property
    @abstractmethod
    def tips(self) -> mx.array:
        """(tips,) int32: the tokens that the next depth follows. At first, the anchor."""

    @property
    @abstractmethod
    def parents(self) -> list[int] | None:
        """The tips' parents as `Rows` takes them, if the anchor is committed and every later tip
        is still pending. None is a chain."""

    @property
    @abstractmethod
    def paths(self) -> list[list[int]]:
        """For each tip, the draft's tokens down to it. Reading it may wait for them."""

    @abstractmethod
    def add(
        self,
        head: Head,
        logits: mx.array,
        ids: mx.array | None = None,
        confidence: mx.array | None = None,
    ) -> None:
        """Adds a depth, from a row of `logits` for each tip.

        Args:
            ids: the tokens that the columns stand for, if they are not the head's.
            confidence: (tips,), in each first choice, to report in place of its probability.
        """

    @abstractmethod
    def carry(self, x: mx.array) -> mx.array:
        """`x` has a row for each tip before the last `add`. Returns each new tip's parent's row."""

    @abstractmethod
    def goes_on(self) -> bool:
        """Whether the limit and the gate allow another depth."""

    @abstractmethod
    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        """For `Cache.commit`: the pending tips that spell the start of `tokens`."""

    @abstractmethod
    def draft(self) -> Draft: ...

    def give(self, draft: Draft) -> None:
        """In place of any `add`: a whole draft. Only a `TreeBuilder` takes one with parents."""
        self.given = draft


class ChainBuilder(DraftBuilder):
    """Waits for no token, unless the gate wants to be asked between the steps."""

    def __init__(self, context: DraftContext, limit: int) -> None:
        super().__init__(context, limit)
        self._tokens: list[mx.array] = []
        self._features: dict[str, list[mx.array]] = defaultdict(list)

    @property
    def tips(self) -> mx.array:
        return self._tokens[-1] if self._tokens else mx.array([self.context.tokens[-1]], mx.int32)

    @property
    def parents(self) -> None:
        return None

    @property
    def paths(self) -> list[list[int]]:
        return [list(map(int, self._tokens))]

    def add(
        self,
        head: Head,
        logits: mx.array,
        ids: mx.array | None = None,
        confidence: mx.array | None = None,
    ) -> None:
        token, prob = head.draw(logits, self.context, self._tokens, ids)
        self._tokens.append(token)
        self._features["confidence"].append(prob if confidence is None else confidence)
        if self._wants_entropy:
            self._features["entropy"].append(head.entropy(logits))
        self.depth += 1

    def carry(self, x: mx.array) -> mx.array:
        return x

    def goes_on(self) -> bool:
        ask = self.context.goes_on
        if self.depth >= self.limit:
            return False
        if ask is None:
            mx.async_eval(self._tokens[-1])  # the device works while the next step is built
            return True
        mx.eval(self._tokens[-1], [values[-1] for values in self._features.values()])
        return ask({name: list(map(float, values)) for name, values in self._features.items()})

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        pairs = list(zip(self._tokens[:-1], tokens, strict=False))
        return list(range(next((i for i, (a, b) in enumerate(pairs) if int(a) != b), len(pairs))))

    def draft(self) -> Draft:
        if not self._tokens:
            return Draft()
        features = {name: mx.concatenate(values) for name, values in self._features.items()}
        return Draft(mx.concatenate(self._tokens), features, drawn=True)


class TreeBuilder(DraftBuilder):
    """Continues the main path of first choices, and the likeliest other nodes of a depth."""

    def __init__(self, context: DraftContext, limit: int, beam: int) -> None:
        super().__init__(context, limit)
        self.beam, self.children = beam, context.branching.children
        # For each node:
        self._tokens: list[int] = []
        self._parents: list[int] = []
        self.features: dict[str, list[float]] = defaultdict(list)
        self._path_probs = {-1: 1.0}  # the product of the confidences down to it; -1 is the anchor
        # Lists of nodes:
        self._tips = [-1]
        self._main_path: list[int] = []
        self._fed: list[int] = []  # the tips that were scored, in the order of their pending rows
        self._sources = [0]  # for each tip, its parent's row in the last logits

    @property
    def tips(self) -> mx.array:
        if not self.depth:
            return mx.array([self.context.tokens[-1]], mx.int32)
        return mx.array([self._tokens[tip] for tip in self._tips], mx.int32)

    @property
    def parents(self) -> list[int] | None:
        return [self._row(self._parents[tip]) for tip in self._tips] if self.depth else None

    @property
    def paths(self) -> list[list[int]]:
        return [self._path(tip) for tip in self._tips]

    def add(
        self,
        head: Head,
        logits: mx.array,
        ids: mx.array | None = None,
        confidence: mx.array | None = None,
    ) -> None:
        self._fed += self._tips if self.depth else []
        paths = self.paths
        first = len(self._tokens)
        sources: list[int] = []
        for source, choices in enumerate(
            head.best(logits, self.context, paths, self.children, ids)
        ):
            if confidence is not None:
                choices = _with_first_prob(choices, float(confidence[source]))
            self.branch(self._tips[source], choices)
            sources += [source] * (len(self._tokens) - first - len(sources))
        if self._wants_entropy:
            self.features["entropy"] += np.asarray(head.entropy(logits))[sources].tolist()
        self._tips = self._choose_tips(range(first, len(self._tokens)))
        self._sources = [sources[tip - first] for tip in self._tips]
        self._main_path.append(self._tips[0])
        self.depth += 1

    def branch(self, parent: int, choices: Sequence[tuple[int, float]]) -> None:
        """Gives a node its children, the first choice first. The anchor is -1."""
        for token, prob in choices:
            self._path_probs[len(self._tokens)] = self._path_probs[parent] * prob
            self._tokens.append(token)
            self._parents.append(parent)
            self.features["confidence"].append(prob)

    def carry(self, x: mx.array) -> mx.array:
        return x if len(x) == len(self._sources) == 1 else x[mx.array(self._sources)]

    def goes_on(self) -> bool:
        ask, path = self.context.goes_on, self._main_path
        if self.depth >= self.limit:
            return False
        return ask is None or ask(
            {name: [values[node] for node in path] for name, values in self.features.items()}
        )

    def rows_of(self, tokens: Sequence[int]) -> list[int]:
        paths = map(self._path, self._fed)
        return [row for row, path in enumerate(paths) if path == list(tokens[: len(path)])]

    def draft(self) -> Draft:
        return Draft(self._tokens, {"confidence": [], **self.features}, self._parents)

    def chain(self) -> Draft:
        """Its first choices alone."""
        nodes = first_choices(self._parents)
        features = {
            name: [values[node] for node in nodes] for name, values in self.features.items()
        }
        return Draft([self._tokens[node] for node in nodes], features)

    def _choose_tips(self, nodes: Sequence[int]) -> list[int]:
        """Which of the newest depth's nodes to continue."""
        return [nodes[0], *self._likeliest(nodes[1:])[: self.beam - 1]]

    def _likeliest(self, nodes: Sequence[int]) -> list[int]:
        return sorted(nodes, key=lambda node: -self._path_probs[node])

    def _row(self, node: int) -> int:
        return -1 if node < 0 else self._fed.index(node)

    def _path(self, node: int) -> list[int]:
        return [] if node < 0 else [*self._path(self._parents[node]), self._tokens[node]]


def _with_first_prob(choices: list[tuple[int, float]], prob: float) -> list[tuple[int, float]]:
    """The other choices are scaled to share what `prob` leaves, and never to pass it."""
    (first, old), *others = choices
    scale = min((1 - prob) / max(1 - old, 1e-6), prob / old)
    return [(first, prob), *((token, p * scale) for token, p in others)]
