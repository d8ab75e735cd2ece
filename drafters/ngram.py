"""Drafts by lookup in the prompt and the output."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specdec import Draft, DraftContext, Drafter, SpecdecError

HALFWAY = 3  # a match of this length gets a confidence of 0.5
LONGEST = 32  # a match is not followed further back than this


@dataclass
class Index:
    """Where each n-gram of a growing text was last used."""

    tokens: Sequence[int]
    sizes: range  # of the n-grams, the longest first
    follows: dict[tuple[int, ...], int] = field(default_factory=dict)  # n-gram -> position after
    indexed: int = 0

    def follow(self, draft: Sequence[int], width: int) -> tuple[list[int], int]:
        """What followed the end of the text and the draft before, and the length of that match."""
        tokens = self.tokens
        for end in range(self.indexed, len(tokens)):
            for n in self.sizes:
                if n <= end:
                    self.follows[tuple(tokens[end - n : end])] = end
        self.indexed = len(tokens)

        tail = [*tokens[-max(LONGEST, self.sizes[0]) :], *draft]
        for n in self.sizes:
            if (start := self.follows.get(tuple(tail[-n:]))) is not None:
                while n < min(start, LONGEST) and tokens[start - n - 1] == tail[-n - 1]:
                    n += 1
                # A match close to the end is a loop, so the copy wraps round.
                period = [*tokens[start : start + width], *draft]
                return [period[i % len(period)] for i in range(width)], n
        return [], 0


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
        return Index(context.tokens, self._sizes)

    def propose(self, state: Index, width: int) -> Draft:
        draft, n = state.follow((), width)
        if not draft:
            return Draft()
        # The longer the match, the likelier that it goes on.
        return Draft(draft, {"confidence": [(n + i) / (n + i + HALFWAY) for i in range(width)]})
