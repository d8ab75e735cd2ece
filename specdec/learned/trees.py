"""The trees that a gate or a rule may ask for in place of the usual one."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from specdec.learned.drafts import TreeBuilder
from specdec.sampling import DraftSampler
from specdec.speculation import Draft, DraftContext, DraftTree
from specdec.speculation.draft import NEGLIGIBLE


def tree_builder(context: DraftContext, limit: int, beam: int) -> TreeBuilder:
    """The kind that the sequence's gate and rule ask for."""
    if context.branching.likeliest:
        return LikeliestBuilder(context, limit, beam)
    kind = SampledBuilder if isinstance(context.sampler, DraftSampler) else TreeBuilder
    return kind(context, limit, beam)


class SampledBuilder(TreeBuilder):
    """For a rule that compares probabilities. It lists the likeliest nodes first.

    A gate may keep any start of that list without bias, since no node's place depends on its own
    token or a later one's: a confidence goes by rank, and only lesser nodes lie below it.
    """

    def draft(self) -> Draft:
        tree = DraftTree(self._tokens, {"confidence": [], **self.features}, self._parents)
        # The gate saw the main path when it allowed each depth, so that must come earlier too.
        ceilings = [self._path_probs[node] for node in [-1, *self._main_path]]
        scores = [
            min(self._path_probs[node], ceilings[depth - 1])
            for node, depth in enumerate(tree.depths())
        ]
        likely = [node for node, score in enumerate(scores) if score >= NEGLIGIBLE]
        tree = tree.take(sorted(likely, key=lambda node: -scores[node]))
        return Draft(tree.tokens, tree.features, tree.parents, drawn=True)


class LikeliestBuilder(TreeBuilder):
    """For `Branching.likeliest`. It spends nothing on a node that is already out of the running."""

    def __init__(self, context: DraftContext, limit: int, beam: int) -> None:
        if not context.sampler.is_greedy:
            context = replace(context, sampler=context.sampler.as_greedy())
        super().__init__(context, limit, beam)
        self._leaders = [-1.0] * context.branching.likeliest  # a heap of path probabilities

    def branch(self, parent: int, choices: Sequence[tuple[int, float]]) -> None:
        count = 0
        for _, prob in choices:
            if not (path_prob := self._path_probs[parent] * prob) > self._leaders[0]:
                break
            heapq.heapreplace(self._leaders, path_prob)
            count += 1
        # A block drafter adds every depth without asking, so each must leave a tip.
        super().branch(parent, choices[: max(count, parent == self._tips[0])])

    def goes_on(self) -> bool:
        return self._path_probs[self._tips[0]] > self._leaders[0] and super().goes_on()

    def _choose_tips(self, nodes: Sequence[int]) -> list[int]:
        best, *others = self._likeliest(nodes)[: self.beam]
        return [best, *(node for node in others if self._path_probs[node] > self._leaders[0])]
