"""REST (He et al., 2024): drafts what most often followed the end of the text in a corpus."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from pydivsufsort import divsufsort, sa_search

from specdec import Draft, DraftContext, Drafter, SpecdecError, Target, read_prompts

END = -1  # follows each text of the corpus
MAX_N, MIN_N = 16, 2  # the lengths of suffix that are looked up
MAX_MATCHES = 5000  # a commoner suffix gives an even sample of its matches


class RestDrafter(Drafter):
    """`corpus` is a prompt file, and `data` has any other arguments of `read_prompts` for it.

    A tree is the `nodes` commonest starts, of up to `depth` tokens, of what follows a match.
    """

    def __init__(
        self,
        corpus: str | os.PathLike[str] | None = None,
        data: Mapping[str, Any] | None = None,
        nodes: int = 64,
        depth: int = 10,
    ) -> None:
        if not (corpus and isinstance(corpus, str | os.PathLike)):
            raise SpecdecError("drafter=rest needs a corpus. Set drafter.corpus to a prompt file.")
        if not all(isinstance(size, int) and 1 <= size <= 255 for size in (nodes, depth)):
            raise SpecdecError(f"nodes and depth must be from 1 to 255, not {nodes!r}, {depth!r}.")
        try:
            rows = read_prompts(corpus, **data or {})
        except SpecdecError as error:
            names = "data.path is drafter.corpus, and data.NAME is drafter.data.NAME"
            raise SpecdecError(f"{error} For the corpus, {names}.") from error
        messages = chain.from_iterable(row.messages([""] * len(row.turns)) for row in rows)
        self._texts = [message["content"] for message in messages]
        self._nodes, self._depth, self._tokenizer = nodes, depth, None

    @property
    def name(self) -> str:
        return "rest"

    def attach(self, target: Target) -> None:
        if self._tokenizer is target.tokenizer:
            return
        encode = partial(target.tokenizer.encode, add_special_tokens=False, verbose=False)
        tokens = chain.from_iterable([*encode(text), END] for text in self._texts)
        self._corpus = np.fromiter(tokens, np.int32)
        self._suffixes = divsufsort(self._corpus)
        self.checkpoint_digest = hashlib.sha256(self._corpus.data).hexdigest()
        self._tokenizer = target.tokenizer

    def propose(self, state: DraftContext, width: int) -> Draft:
        tree, path = self._tree(state.tokens), [-1]
        for node, parent in enumerate(tree.parents or ()):
            if parent == path[-1] and len(path) <= width:
                path.append(node)
        confidence = [float(tree.features["confidence"][node]) for node in path[1:]]
        return Draft([int(tree.tokens[node]) for node in path[1:]], {"confidence": confidence})

    def propose_trees(
        self, states: Sequence[DraftContext], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        return [self._tree(state.tokens) for state in states]

    def _tree(self, tokens: Sequence[int]) -> Draft:
        """From the longest suffix of `tokens` that occurs with a token after it."""
        for n in range(min(MAX_N, len(tokens)), MIN_N - 1, -1):
            count, first = sa_search(self._corpus, self._suffixes, np.array(tokens[-n:], np.int32))
            if not count:
                continue
            starts = self._suffixes[first : first + count : -(-count // MAX_MATCHES)]
            following = self._corpus.take(starts[:, None] + n + np.arange(self._depth), mode="clip")
            if (tree := _heaviest_nodes(following, self._nodes)).tokens:
                return tree
        return Draft()


def _heaviest_nodes(following: np.ndarray, limit: int) -> Draft:
    """Of the trie of (matches, depth) tokens. The rows are sorted, so a node is a run of them."""
    matches = len(following)
    differs = np.diff(following, axis=0, prepend=END - 1) != 0
    firsts = np.flatnonzero(np.logical_or.accumulate(differs, axis=1).T)  # depth * matches + row
    counts = np.diff(firsts, append=following.size)
    parents = np.searchsorted(firsts, firsts - matches, side="right") - 1
    confidence = counts / (1 + np.append(counts, matches)[parents])  # 1 stands for the unseen
    counts[np.logical_or.accumulate(following == END, axis=1).T.flat[firsts]] = 0

    nodes = np.argsort(-counts, kind="stable")[: min(limit, np.count_nonzero(counts))].tolist()
    places = {node: place for place, node in enumerate(nodes)}
    return Draft(
        following.T.flat[firsts[nodes]].tolist(),
        {"confidence": confidence[nodes].tolist()},
        [places.get(parent, -1) for parent in parents[nodes].tolist()],
    )
