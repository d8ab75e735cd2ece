"""Token Recycling (Luo et al., 2024): drafts from what the target last ranked after each token."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from specdec import Draft, DraftContext, Drafter, SpecdecError, Target, Verification


class RecyclingDrafter(Drafter):
    """Keeps the target's `top_k` choices after every verified row, rejected or not.

    The table outlives the prompt. A tree has the chain of first choices, and up to `nodes` of the
    likeliest other paths.
    """

    def __init__(self, top_k: int = 8, nodes: int = 32) -> None:
        if not all(isinstance(size, int) and 1 <= size <= 255 for size in (top_k, nodes)):
            raise SpecdecError(f"top_k and nodes must be from 1 to 255, not {top_k!r}, {nodes!r}.")
        self._top_k, self._nodes, self._fits = top_k, nodes, ""
        self._tokens, self._probs = np.zeros((0, 0), np.int32), np.zeros((0, 0), np.float32)

    @property
    def name(self) -> str:
        return "recycling"

    def attach(self, target: Target) -> None:
        self._kernels = target.kernels
        if self._fits != target.revision:  # a token with no row yet has probabilities of 0
            shape = target.vocab_size, min(self._top_k, target.vocab_size)
            self._tokens, self._probs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
            self._fits = target.revision

    def state_dict(self) -> dict[str, Any]:
        return {"target": self._fits, "tokens": self._tokens, "chances": self._probs}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._fits, self._tokens, self._probs = saved["target"], saved["tokens"], saved["chances"]

    def start(self, context: DraftContext) -> DraftContext:
        """A prefill scores only its last row, so the prompt's own next tokens stand in for the
        logits of the rest. They get half of each entry's probability."""
        prompt, successors = context.tokens[: context.prompt_length], defaultdict(list)
        for token, following in pairwise(prompt):
            successors[token].append(following)
        for token, seen in successors.items():
            probabilities = defaultdict(float, self._entry(token))
            for following in seen:
                probabilities[following] += 1 / len(seen)
            ranked = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[
                : self._top_k
            ]
            self._tokens[token, : len(ranked)] = ranked
            self._probs[token, : len(ranked)] = [
                probabilities[successor] / 2 for successor in ranked
            ]
        return context

    def on_verify(self, state: DraftContext, verification: Verification) -> None:
        logits, path = verification.logits, verification.path
        best = self._kernels.top_k(logits, self._tokens.shape[1])  # (rows, top_k), in no order
        probs = mx.take_along_axis(self._kernels.softmax(logits), best, axis=1)
        mx.eval(best, probs)
        tokens, probabilities = np.asarray(best), np.asarray(probs)
        # Kept rows go last, so they win where a token came twice.
        for row in sorted(range(len(tokens)), key=lambda row: row in path):
            token, ranked = verification.tokens[row], np.argsort(-probabilities[row], kind="stable")
            self._tokens[token], self._probs[token] = (
                tokens[row, ranked],
                probabilities[row, ranked],
            )

    def propose(self, state: DraftContext, width: int) -> Draft:
        chain = self._grow(state.tokens[-1], width, branches=0)
        return Draft(chain.tokens, chain.features)

    def propose_trees(
        self, states: Sequence[DraftContext], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        pairs = zip(states, depths, strict=True)
        return [self._grow(state.tokens[-1], depth, self._nodes) for state, depth in pairs]

    def _entry(self, token: int) -> list[tuple[int, float]]:
        choices = zip(self._tokens[token].tolist(), self._probs[token].tolist(), strict=True)
        return [(choice, probability) for choice, probability in choices if probability > 0]

    def _grow(self, anchor: int, depth: int, branches: int) -> Draft:
        tokens, confidence, parents = list[int](), list[float](), list[int]()
        # (is a branch, -path probability, parent, depth, token, probability): first choices lead
        frontier: list[tuple[bool, float, int, int, int, float]] = []

        def offer(node: int, token: int, level: int, path_prob: float, is_branch: bool) -> None:
            for rank, (child, prob) in enumerate(self._entry(token) if level < depth else ()):
                probability = _confidence(prob, rank)
                order = is_branch or rank > 0, -path_prob * probability
                heapq.heappush(frontier, (*order, node, level + 1, child, probability))

        offer(-1, anchor, 0, 1.0, False)
        while frontier and (branches or not frontier[0][0]):
            is_branch, score, parent, level, token, probability = heapq.heappop(frontier)
            tokens.append(token)
            confidence.append(probability)
            parents.append(parent)
            branches -= is_branch
            offer(len(tokens) - 1, token, level, -score, is_branch)
        return Draft(tokens, {"confidence": confidence}, parents)


def _confidence(prob: float, rank: int) -> float:
    """The probability was for another context, so it is shrunk towards what its rank suggests."""
    return (prob + 0.4 / (1 + rank) ** 1.5) / 2
