"""Turns tokens into text as they come, and watches for stop strings."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from specdec.engine.outputs import Piece

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

# Is given each new piece of text and its tokens, until it returns where the answer starts.
AnswerFinder = Callable[[str, Sequence[int]], int | None]


class TextStream:
    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        stops: Sequence[str],
        find_answer: AnswerFinder | None = None,
    ) -> None:
        self.text = ""
        self.stopped = False
        self.pieces: list[Piece] = []  # all that `take` has returned
        self._ends: list[int] = []  # the text's length after each token
        self.kinds: list[str] = []  # each token's `Piece.kind`
        self._stops = stops
        self._find_answer = find_answer
        self._answer_start = None if find_answer else 0
        self._decode = _decoder(tokenizer)
        self._mend = _mender(tokenizer)
        # A token's text can depend on the one before it, so each is decoded after its neighbour.
        ends = (list(prompt[-n:]) for n in range(1, 5))  # a character has up to 4 bytes
        self._before = next((end for end in ends if "\ufffd" not in self._decode(end)), [])
        self._waiting: list[int] = []  # the bytes of a character that is not whole yet
        self._taken = 0

    def add(self, token: int) -> None:
        self._waiting.append(token)
        self._settle(final=False)
        self._ends.append(len(self.text))

    def take(self, kinds: Sequence[str], final: bool) -> list[Piece]:
        """The text that is new since the last call, by the token that completed it. `kinds` has
        each new token's. Until the `final` call, an end that may become a stop string is held."""
        self.kinds += kinds
        if final and self._waiting and not self.stopped:
            self._settle(final=True)
        ends, pieces = self._ends, []
        end = len(self.text) if final else len(self.text) - self._held()
        while self._taken < end:
            start = self._taken
            token = bisect_right(ends, start, hi=len(ends) - 1)  # a stop string cuts the last short
            self._taken = end if token == len(ends) - 1 else min(end, ends[token])
            # A character may take several tokens, and a correction of any of them must show.
            first = bisect_left(ends, start, hi=token) + bool(start)
            kind = "corrected" if "corrected" in self.kinds[first:token] else self.kinds[token]
            pieces.append(Piece(self.text[start : self._taken], kind))
        self.pieces += pieces
        return pieces

    def _held(self) -> int:
        if not self._stops:
            return 0
        starts = (stop[:n] for stop in self._stops for n in range(1, len(stop)))
        return max((len(start) for start in starts if self.text.endswith(start)), default=0)

    def _settle(self, final: bool) -> None:
        new = self._decode(self._before + self._waiting)[len(self._decode(self._before)) :]
        if "\ufffd" in new and self._mend:
            start = len(self._decode(self._mend(self._before)))
            new = self._decode(self._mend(self._before + self._waiting))[start:]
        whole = final or not new.endswith("\ufffd")
        text = self.text + (new if whole else new.rstrip("\ufffd"))
        if whole and self._find_answer and self._answer_start is None:
            self._answer_start = self._find_answer(new, self._waiting)
        if hits := self._stops_in(text):
            self.text = text[: min(hits)]
            self.stopped = True
        elif whole:
            self.text = text
            self._before, self._waiting = self._waiting, []

    def _stops_in(self, text: str) -> list[int]:
        """The place of each stop string that the end of `text` completes."""
        if (start := self._answer_start) is None:
            return []
        places = (text.find(stop, max(start, len(self.text) - len(stop))) for stop in self._stops)
        return [at for at in places if at >= 0]


def _decoder(tokenizer: Any) -> Callable[[list[int]], str]:
    """transformers' checks around its backend cost 1% of a small model's step."""
    if tokenizer.is_fast:
        return partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    return partial(tokenizer.decode, clean_up_tokenization_spaces=False)


def _mender(tokenizer: Any) -> Callable[[list[int]], list[int]] | None:
    """Under byte fallback, one bad byte makes `tokenizers` decode its whole run as U+FFFD. This
    respells each run as valid UTF-8, with U+FFFD for the bad bytes alone."""
    backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
    if backend is None or backend.token_to_id("<0xEF>") is None:
        return None

    def is_byte(token: int) -> bool:
        return bool(BYTE_TOKEN.fullmatch(backend.id_to_token(token) or ""))

    def respell(run: Iterable[int]) -> list[int]:
        data = bytes(int(backend.id_to_token(token)[3:5], 16) for token in run)
        return [backend.token_to_id(f"<0x{b:02X}>") for b in data.decode(errors="replace").encode()]

    return lambda tokens: [
        token
        for bytewise, run in groupby(tokens, is_byte)
        for token in (respell(run) if bytewise else run)
    ]
