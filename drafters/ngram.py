"""Drafts by lookup in the prompt and the output."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specdec import Draft, DraftContext, Drafter, SpecdecError

HALFWAY = 3  # a match of this length gets a confidence of 0.5
LONGEST = 32  # a match is not followed further back than this


@dataclass
class Index:
    tokens: Sequence[int]
    follows: dict[tuple[int, ...], int] = field(default_factory=dict)  # n-gram -> position after
    indexed: int = 0


class NgramDrafter(Drafter):
    """Finds the latest earlier use of the last `n` tokens, longest first, and copies on from it."""

    def __init__(self, min_n: int = 2, max_n: int = 4) -> None:
        if not (isinstance(min_n, int) and isinstance(max_n, int) and 1 <= min_n <= max_n <= 64):
            raise SpecdecError(f"Choose 1 <= min_n <= max_n <= 64, not {min_n!r} and {max_n!r}.")
        self._sizes = range(max_n, min_n - 1, -1)

    @property
    def name(self) -> str:
        return "ngram"

    def start(self, context: DraftContext) -> Index:
        return Index(context.tokens)

    def propose(self, state: Index, width: int) -> Draft:
        tokens = state.tokens
        for end in range(state.indexed, len(tokens)):
            for n in self._sizes:
                if n <= end:
                    state.follows[tuple(tokens[end - n : end])] = end
        state.indexed = len(tokens)

        for n in self._sizes:
            if (start := state.follows.get(tuple(tokens[-n:]))) is not None:
                # A match close to the end is a loop, so the copy wraps round.
                period = len(tokens) - start
                while n < min(start, LONGEST) and tokens[start - n - 1] == tokens[-n - 1]:
                    n += 1
                # The longer the match, the likelier that it goes on.
                confidence = [(n + i) / (n + i + HALFWAY) for i in range(width)]
                draft = [tokens[start + i % period] for i in range(width)]
                return Draft(draft, {"confidence": confidence})
        return Draft()
