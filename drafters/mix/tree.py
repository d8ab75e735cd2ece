"""The one tree that a mix's parts fill."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

from drafters.mix.calibration import Calibration, part_feature
from specdec import Draft, DraftContext, SpecdecError
from specdec.learned import TreeBuilder

UNSTATED = 0.5  # the confidence of a drafter that reports none


@dataclass(slots=True)
class Offer:
    """A node in the trie of all that the parts have proposed."""

    confidences: list[float]  # by part
    depth: int = 0
    children: dict[int, "Offer"] = field(default_factory=dict)
    is_placed: bool = False  # whether its children are in the tree

    def offer(self, token: int, part: int, confidence: float) -> "Offer":
        if token not in self.children:
            self.children[token] = Offer([0.0] * len(self.confidences), self.depth + 1)
        child = self.children[token]
        child.confidences[part] = min(confidence, 1.0) if confidence > 0 else 0.0
        return child


class FusedTree(TreeBuilder):
    """Takes in whole drafts, and then lets the last part add a depth at a time. That part so goes
    on from whichever tokens are likeliest by all the parts, and need not have proposed them."""

    def __init__(
        self, context: DraftContext, limit: int, beam: int, parts: int, calibration: Calibration
    ) -> None:
        super().__init__(context, limit, beam)
        self._calibration, self._last_part, self._deepest = calibration, parts - 1, limit
        self._offers = {-1: Offer([0.0] * parts)}  # by node
        self._names = list(map(part_feature, range(parts)))

    @property
    def confidence(self) -> float:
        """The probability of the likeliest first token so far, or -1 if there is none."""
        return max((prob for _, prob in self._ranked(self._offers[-1])), default=-1)

    def merge(self, part: int, draft: Draft) -> None:
        if draft.scratch is not None:
            raise SpecdecError("A mix computes no scratch rows for its parts. Run that one alone.")
        offers = {-1: self._offers[-1]}
        probs = _numbers(draft.features.get("confidence", [UNSTATED] * len(draft.tokens)))
        for i, (parent, token) in enumerate(draft.edges()):
            offers[i] = offers[parent].offer(token, part, probs[i])

    def give(self, draft: Draft) -> None:
        self.merge(self._last_part, draft)

    def branch(self, parent: int, choices: Sequence[tuple[int, float]]) -> None:
        offers = self._offers[parent]
        for token, prob in choices:
            offers.offer(token, self._last_part, prob)
        offers.is_placed, ranked = True, self._ranked(offers)
        for node, (token, _) in enumerate(ranked, start=len(self._offers) - 1):
            child = self._offers[node] = offers.children[token]
            for name, confidence in zip(self._names, child.confidences, strict=True):
                self.features[name].append(confidence)
        super().branch(parent, ranked)

    def goes_on(self) -> bool:
        if not (going := super().goes_on()):
            self._deepest = self.depth  # the whole draft ends here
        return going

    def finish(self, spared: bool, branches: bool) -> Draft:
        """Adds what the earlier parts offer below the nodes that were not continued."""
        node = -1
        while node < len(self._offers) - 1:
            offer = self._offers[node]
            if offer.children and not offer.is_placed and offer.depth < self._deepest:
                self.branch(node, [])
            node += 1
        return replace(self.draft() if branches else self.chain(), spared=spared)

    def _ranked(self, parent: Offer) -> list[tuple[int, float]]:
        probs = self._calibration.probs([child.confidences for child in parent.children.values()])
        return sorted(zip(parent.children, probs, strict=True), key=itemgetter(1), reverse=True)


def _numbers(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)
