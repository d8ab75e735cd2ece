"""Lookahead decoding (Fu et al., 2024): the target's own Jacobi guesses fill a pool of n-grams."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from specdec import Draft, DraftContext, Drafter, SpecdecError, Verification

MAX_ROWS = 256  # a pass with a static draft has at most these, the anchor's included

Gram = tuple[int, ...]


@dataclass
class State:
    tokens: Sequence[int]
    levels: list[list[int]]  # (n - 1, window) guesses, the oldest first
    pool: dict[int, dict[Gram, None]]  # by first token: the rests of n-grams, the oldest first
    scratch: Draft | None = None  # the window's rows, from `propose` until `on_verify`


class LookaheadDrafter(Drafter):
    """The paper's W is `window`, N is `n`, and G is `guesses`.

    With `from_prompt`, the pool starts with the prompt's own n-grams.
    """

    def __init__(
        self, window: int = 7, n: int = 5, guesses: int = 7, from_prompt: bool = False
    ) -> None:
        is_whole = all(isinstance(size, int) and size > 0 for size in (window, n, guesses))
        if not (is_whole and n >= 3 and (window + guesses) * (n - 1) <= MAX_ROWS):
            raise SpecdecError(
                "Lookahead needs a window and guesses from 1, an n from 3, and at most "
                f"{MAX_ROWS} rows in (window + guesses) * (n - 1). "
                f"It has window={window!r}, n={n!r} and guesses={guesses!r}."
            )
        self._window, self._n, self._guesses, self._from_prompt = window, n, guesses, from_prompt

    @property
    def name(self) -> str:
        return "lookahead"

    @property
    def cost_key(self) -> str:
        return f"lookahead {self._window}, {self._n}, {self._guesses}"

    def start(self, context: DraftContext) -> State:
        prompt, choices = context.tokens[: context.prompt_length], random.Random(0).choices
        levels = [choices(prompt, k=self._window) for _ in range(self._n - 1)]
        state = State(context.tokens, levels, defaultdict(dict))
        for first in range(len(prompt) - self._n + 1 if self._from_prompt else 0):
            self._remember(state, prompt[first : first + self._n])
        return state

    def propose(self, state: State, width: int) -> Draft:
        # The lookahead branch. The oldest level is a chain that starts with the anchor, and below
        # each of its nodes hangs the rest of that column.
        anchor, window = state.tokens[-1], self._window
        state.levels[0][0] = anchor
        tokens = [token for level in state.levels for token in level]
        parents = [node - 1 if node < window else node - window for node in range(len(tokens))]
        state.scratch = Draft(tokens[1:], parents=[parent - 1 for parent in parents[1:]])

        # The verification branch: the pool's n-grams for the anchor, the latest first, as a trie.
        nodes: dict[Gram, int] = {(): -1}
        for gram in reversed(state.pool.get(anchor, {})):
            for end in range(1, min(width, len(gram)) + 1):
                nodes.setdefault(gram[:end], len(nodes) - 1)
        paths = list(nodes)[1:]
        parents = [nodes[path[:-1]] for path in paths]
        return Draft([path[-1] for path in paths], parents=parents, scratch=state.scratch)

    def on_verify(self, state: State, verification: Verification) -> None:
        """One Jacobi step: the token after each column makes it an n-gram, and a new level."""
        scratch, state.scratch = state.scratch, None
        ends = verification.rows_of(scratch)[-self._window :] if scratch else []
        rows = [row for row in ends if row is not None]
        if len(rows) < self._window:  # the gate left this round plain
            return
        level = np.asarray(verification.logits[mx.array(rows)].argmax(axis=1)).tolist()
        for column in zip(*state.levels, level, strict=True):
            self._remember(state, column)
        state.levels = [*state.levels[1:], level]

    def _remember(self, state: State, gram: Sequence[int]) -> None:
        grams, rest = state.pool[gram[0]], tuple(gram[1:])
        grams.pop(rest, None)
        grams[rest] = None
        if len(grams) > self._guesses:
            del grams[next(iter(grams))]
