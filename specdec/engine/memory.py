"""What the target and the drafter hold of a sequence."""

from collections.abc import Sequence

import mlx.core as mx

from specdec.chat.media import media_of
from specdec.engine.transcript import Transcript
from specdec.speculation import DraftContext, DraftCursor, Drafter
from specdec.speculation.cursor import Taps, join_taps
from specdec.target import Cache, Output, PrefixCache, Tap, Target


class Memory:
    """The cache and the drafter's state for one sequence. Only its methods change it."""

    cache: Cache  # `open` or `copy` sets it
    cursor: DraftCursor  # `start_drafter` sets it, once there is a first token
    last_logits: tuple[mx.array, int]  # the last pass's, and the row that gave the last token

    def __init__(self, prefix_scope: str) -> None:
        self._scope = prefix_scope
        self.cached_tokens = 0  # how many of the prompt's came from the prefix cache
        self._taps: list[Taps] = []  # the kept rows' states, for as long as anything needs them
        self._holds_taps = True

    def open(
        self, target: Target, prompt: list[int], prefixes: PrefixCache | None, taps: Sequence[Tap]
    ) -> None:
        hit = None if prefixes is None else prefixes.fetch(prompt, taps, self._scope)
        self.cache, states = hit or (target.new_cache(), {})
        self.cache.media = media_of(prompt)
        self.cached_tokens = self.cache.length
        self._hold(states)

    def copy(self, first: "Memory") -> None:
        """Starts from the prompt that a request's first sample has read."""
        self.cache = first.cache.fork()
        self.cached_tokens = first.cached_tokens
        self.last_logits = first.last_logits
        self._taps = list(first._taps)

    def keep_prompt(self, output: Output) -> None:
        """Commits a chunk of the prompt."""
        self.cache.commit()
        self.last_logits = output.logits, 0
        self._hold(output.taps)

    def start_drafter(self, drafter: Drafter, context: DraftContext, holds_taps: bool) -> None:
        """Hands the drafter the prompt. Unless `holds_taps`, no taps are kept here from now on."""
        self.cursor = DraftCursor(drafter, context)
        self.cursor.keep(context.tokens[: context.prompt_length], self.taps(drafter.taps))
        self._holds_taps = holds_taps
        if not holds_taps:
            self._taps = []

    def keep_path(self, output: Output, path: list[int], tokens: list[int]) -> None:
        """Commits the rows of `path`, and rolls the rest back. `tokens` is the whole text."""
        start, taps = self.cache.length, output.taps
        if taps and len(path) < len(output.logits):
            rows = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(path)
            taps = {tap: states[rows] for tap, states in taps.items()}
        self.cache.commit(path)
        self.last_logits = output.logits, path[-1]
        self._hold(taps)
        self.cursor.keep(tokens[start : self.cache.length], taps)

    def save(self, prefixes: PrefixCache | None, text: Transcript) -> None:
        """Stores the committed rows, for a later prompt to start from."""
        self.cache.rollback()  # a step may be in flight past the last token
        if prefixes is not None:
            taps = self.taps(list(self._taps[0])) if self._taps else {}
            has_ended = bool(text.finish_reason)
            prefixes.store(text.tokens, self.cache, taps, len(text.prompt), self._scope, has_ended)

    def taps(self, wanted: Sequence[Tap]) -> dict[Tap, mx.array]:
        """(kept rows, hidden) for each."""
        return join_taps(self._taps, wanted) if self._taps else {}

    def _hold(self, taps: Taps) -> None:
        if taps and self._holds_taps:
            self._taps.append(taps)
