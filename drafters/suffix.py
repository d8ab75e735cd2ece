"""Suffix decoding (Oliaro et al., 2024): drafts what most often followed the end of the text."""

from array import array
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import numpy as np

from specdec import Draft, DraftContext, Drafter, SpecdecError, Verification

END = -1  # between two texts
DEEPEST = 64  # the longest match that is measured
LATEST = 64  # only so many of a match's occurrences are counted


@dataclass
class State:
    context: DraftContext
    earlier: np.ndarray  # the outputs before its own, end to end
    output: "array[int]"  # its own, for later sequences to search


class SuffixDrafter(Drafter):
    """Searches this sequence, and the last `max_tokens` tokens of earlier outputs.

    Each length of match gives a chain of the commonest next tokens, and the chain with the most
    expected tokens wins. The counts are a suffix tree's, but are found by a scan.
    """

    def __init__(self, max_tokens: int = 200_000) -> None:
        if not isinstance(max_tokens, int) or max_tokens < 0:
            raise SpecdecError(f"drafter.max_tokens must be 0 or more, not {max_tokens!r}.")
        self._max_tokens = max_tokens
        # Each ends with END, so that joining their buffers gives the text to search.
        self._outputs: deque[array[int]] = deque()

    @property
    def name(self) -> str:
        return "suffix"

    def state_dict(self) -> dict[str, Any]:
        return {"outputs": [self._joined()[:-1]] if self._outputs else []}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """One of its arrays may hold several outputs, with END between them."""
        text = [token for outputs in saved["outputs"] for token in (*outputs.tolist(), END)]
        ends = [place + 1 for place, token in enumerate(text) if token == END]
        self._outputs = deque(array("i", text[first:end]) for first, end in pairwise([0, *ends]))

    def start(self, context: DraftContext) -> State:
        earlier = self._joined()
        while len(earlier) - len(self._outputs) > self._max_tokens:
            earlier = earlier[len(self._outputs.popleft()) :]
        self._outputs.append(output := array("i", [END]))
        return State(context, earlier, output)

    def on_verify(self, state: State, verification: Verification) -> None:
        state.output[-1:-1] = array("i", state.context.tokens[-len(verification.path) :])

    def propose(self, state: State, width: int) -> Draft:
        tokens = np.array(state.context.tokens, np.int32)
        chains = (
            _follow(text, ends[-LATEST:].tolist(), length, width)
            for text in (tokens, state.earlier)
            for length, ends in _matches(text, tokens)
        )
        return max(chains, key=_expected_tokens, default=Draft())

    def _joined(self) -> np.ndarray:
        return np.frombuffer(b"".join(self._outputs), np.int32)


def _matches(text: np.ndarray, pattern: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each set of places where an end of `pattern` occurs: its length, and what follows it."""
    ends = np.flatnonzero(text[:-1] == pattern[-1]) + 1
    for length in range(1, DEEPEST + 1):
        if not len(ends):
            return
        longer = ends[ends > length] if length < min(DEEPEST, len(pattern)) else ends[:0]
        longer = (
            longer[text[longer - length - 1] == pattern[-length - 1]] if len(longer) else longer
        )
        if len(longer) < len(ends):
            yield length, ends
        ends = longer


def _follow(text: np.ndarray, ends: list[int], length: int, width: int) -> Draft:
    tokens, confidence = list[int](), list[float]()
    while len(tokens) < width and (ends := [e for e in ends if e < len(text) and text[e] != END]):
        following = text[ends].tolist()
        token, count = Counter(reversed(following)).most_common(1)[0]  # the latest wins a tie
        # The unseen continuations get a count too, which is larger after a short match.
        confidence.append(count / (len(ends) + 3 / (length + len(tokens))))
        tokens.append(token)
        ends = [end + 1 for end, follower in zip(ends, following, strict=True) if follower == token]
    return Draft(tokens, {"confidence": confidence})


def _expected_tokens(chain: Draft) -> float:
    return sum(accumulate(map(float, chain.features["confidence"]), mul))
