"""Turns tokens into text as they come, and watches for stop strings."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self.ends: list[int] = []  # the text's length after each token
        self._tokenizer, self._stops = tokenizer, stops
        # A token's text can depend on the one before it, so each is decoded after its neighbour.
        self._before = [] if "\ufffd" in self._decode(prompt[-1:]) else list(prompt[-1:])
        self._waiting: list[int] = []  # the bytes of a character that is not whole yet
        self._taken = 0

    def add(self, token: int) -> None:
        self._waiting.append(token)
        self._settle(final=False)
        self.ends.append(len(self.text))

    def finish(self) -> None:
        if self._waiting and not self.stopped:
            self._settle(final=True)
        self._stops = ()

    def take(self) -> str:
        """The text that is new since the last call, less an end that may become a stop string."""
        held = max(
            (
                n
                for stop in self._stops
                for n in range(1, len(stop))
                if self.text.endswith(stop[:n])
            ),
            default=0,
        )
        start, self._taken = self._taken, len(self.text) - held
        return self.text[start : self._taken]

    def _settle(self, final: bool) -> None:
        new = self._decode(self._before + self._waiting)[len(self._decode(self._before)) :]
        whole = final or not new.endswith("\ufffd")
        text = self.text + (new if whole else new.rstrip("\ufffd"))
        found = [text.find(stop, max(0, len(self.text) - len(stop))) for stop in self._stops]
        if hits := [at for at in found if at >= 0]:
            self.text, self.stopped = text[: min(hits)], True
        elif whole:
            self.text, self._before, self._waiting = text, self._waiting, []

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
