"""A drafter's sampler under a rule that compares probabilities."""

from collections import Counter
from collections.abc import Sequence

import mlx.core as mx

from specdec.errors import SpecdecError
from specdec.kernels import Filters
from specdec.sampling.sampler import Paths, Sampler, tree_paths

NOT_DRAWN = "A draft says `drawn`, but not all of it was. Leave that out."


class DraftSampler(Sampler):
    """It keeps the distribution of each draw, for the rule.

    Its noise is its own, and new in every round: the noise that drew a rejected token would draw
    that token again more often than its probability says.
    """

    def __init__(
        self, sampler: Sampler, tokens: Sequence[int], draws_siblings: bool = True
    ) -> None:
        vars(self).update(vars(sampler))
        self._tokens, self._draws_siblings = tokens, draws_siblings
        self._probs: dict[int, mx.array] = {}  # a chain's, by position
        # A tree's, by the path to a parent: its children, and their distribution.
        self._siblings: dict[tuple[int, ...], tuple[list[int], mx.array]] = {}

    def draw(
        self, logits: mx.array, tokens: Sequence[int], draft: Sequence[int] | mx.array = ()
    ) -> mx.array:
        probs, end = self.probs(logits, tokens, draft), len(tokens) + len(draft) + 1
        self._probs |= {end - len(probs) + row: probs[row] for row in range(len(probs))}
        return super().draw(logits, tokens, draft)

    def draw_siblings(
        self, logits: mx.array, tokens: Sequence[int], paths: Paths, count: int
    ) -> list[list[int]]:
        probs = self.tree_probs(logits, tokens, paths)
        # Each parent has noise of its own, so that a failed branch says nothing of the next.
        keys = [self.draws.key(len(tokens), f"draft below {list(path)}") for path in paths]
        drawn = self._race(mx.log(probs), keys, Filters(float(self._draws_siblings)), count)
        for row, (path, children) in enumerate(zip(paths, drawn, strict=True)):
            self._siblings[tuple(path)] = children, probs[row]
        return drawn

    def take_probs(
        self, draft: Sequence[int], parents: Sequence[int] | None, vocab_size: int
    ) -> list[mx.array]:
        """Forgets all its draws, and returns the distribution of each token of `draft`.

        It returns none if the drafter could draw ids that the target lacks, as those are dropped.
        """
        chain, tree, self._probs, self._siblings = self._probs, self._siblings, {}, {}
        rows = [probs for _, probs in tree.values()] if tree else chain.values()
        is_certain = not draft or ((tree or parents) and not self._draws_siblings)
        if is_certain or max(map(len, rows), default=0) > vocab_size:
            return []
        if parents is None and not tree:
            positions = range(len(self._tokens), len(self._tokens) + len(draft))
            if not chain.keys() >= set(positions):
                raise SpecdecError(NOT_DRAWN)
            return [chain[position] for position in positions]
        taken, listed = [], Counter[tuple[int, ...]]()
        for path in tree_paths(draft, parents or range(-1, len(draft) - 1))[1:]:
            parent = path[:-1]
            if parent not in tree or tree[parent][0][listed[parent] :][:1] != [path[-1]]:
                raise SpecdecError(NOT_DRAWN)  # siblings must keep the order drawn
            listed[parent] += 1
            taken.append(tree[parent][1])
        return taken

    def _key(self, position: int) -> int:
        return self.draws.key(position, f"draft after {len(self._tokens)}")
