"""Turns tokens into text as they come, and watches for stop strings."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from specdec.engine.outputs import Piece


class TextStream:
    def __init__(self, tokenizer: Any, prompt: list[int], stops: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self.pieces: list[Piece] = []  # that were taken
        self._ends: list[int] = []  # the text's length after each token
        self._kinds: list[str] = []
        self._decode, self._stops = _decoder(tokenizer), stops
        # A token's text can depend on the one before it, so each is decoded after its neighbour.
        self._before = [] if "\ufffd" in self._decode(prompt[-1:]) else list(prompt[-1:])
        self._waiting: list[int] = []  # the bytes of a character that is not whole yet
        self._taken = 0

    def add(self, token: int) -> None:
        self._waiting.append(token)
        self._settle(final=False)
        self._ends.append(len(self.text))

    def take(self, kinds: Sequence[str], final: bool) -> list[Piece]:
        """The text that is new since the last call, by the token that completed it. `kinds` has
        each new token's. Until the `final` call, an end that may become a stop string is held."""
        self._kinds += kinds
        if final and self._waiting and not self.stopped:
            self._settle(final=True)
        ends, pieces, end = self._ends, [], len(self.text) - (0 if final else self._held())
        while (start := self._taken) < end:
            token = bisect_right(ends, start, hi=len(ends) - 1)  # a stop string cuts the last short
            self._taken = end if token == len(ends) - 1 else min(end, ends[token])
            pieces.append(Piece(self.text[start : self._taken], self._kinds[token]))
        self.pieces += pieces
        return pieces

    def _held(self) -> int:
        if not self._stops:
            return 0
        starts = (stop[:n] for stop in self._stops for n in range(1, len(stop)))
        return max((len(start) for start in starts if self.text.endswith(start)), default=0)

    def _settle(self, final: bool) -> None:
        new = self._decode(self._before + self._waiting)[len(self._decode(self._before)) :]
        whole = final or not new.endswith("\ufffd")
        text = self.text + (new if whole else new.rstrip("\ufffd"))
        found = [text.find(stop, max(0, len(self.text) - len(stop))) for stop in self._stops]
        if hits := [at for at in found if at >= 0]:
            self.text, self.stopped = text[: min(hits)], True
        elif whole:
            self.text, self._before, self._waiting = text, self._waiting, []


def _decoder(tokenizer: Any) -> Callable[[list[int]], str]:
    """transformers' checks around its backend cost 1% of a small model's step."""
    if tokenizer.is_fast:
        return partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    return partial(tokenizer.decode, clean_up_tokenization_spaces=False)
