"""Splits a model's reply, as it comes, into reasoning, content and tool calls."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import regex

from specdec.chat import forms
from specdec.chat.calls.literals import skip_space
from specdec.chat.calls.schemas import Schema
from specdec.chat.calls.syntax import Call, Syntax
from specdec.chat.channels import Channels, Place
from specdec.chat.dialect import dialect_of

MARKER_TOKENS = 32  # so many of a prompt's last tokens hold any marker and the space after it
FENCE = re.compile(r"^ {0,3}```", re.MULTILINE)


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyReader:
    """The deltas join to the same message wherever the text is cut.

    Text is held while it may be markup. Only the rest of the reply shows where a call's last
    value ends, so everything from the first call on is held until the reply is over.

    Args:
        place: where the prompt leaves the reply.
        tools: each offered tool's schema, by name.
        is_continued: the reply goes on from the middle of a message, so its first space is text.
    """

    def __init__(
        self,
        tokenizer: Any,
        place: Place,
        tools: Mapping[str, Schema] | None = None,
        is_continued: bool = False,
        max_calls: int | None = None,
    ) -> None:
        dialect = dialect_of(tokenizer)
        self._channels, self._tools = dialect.channels, tools or {}
        self._syntaxes = dialect.syntaxes if tools else ()
        self._tokens = MarkerTokens(tokenizer, dialect.marker_ids)
        self._place = place if self._channels else Place.ANSWER
        self._max_calls = max_calls
        self._text, self._at = "", 0  # all before `_at` has been dealt with
        self._content = ""  # so far
        self._sent = 0  # how many characters of the content have gone out
        self._follows_marker = place is not Place.START and not is_continued
        self._delta, self._is_over, self._is_whole = Delta(), False, False
        self.calls = 0
        self._answer_start: int | None = 0 if self._place is Place.ANSWER else None

    def add(self, text: str, tokens: Sequence[int], finish: str | None = None) -> Delta:
        """`finish` is the engine's reason, with the last of the text."""
        self._text += text
        self._tokens.add(tokens)
        self._is_over, self._is_whole = finish is not None, finish == "end_token"
        self._delta = delta = Delta()
        while self._step():
            pass
        # Whitespace before a call is no content, and only later text shows whether one comes.
        is_blank = self._syntaxes and not self._content.strip()
        if not is_blank or (self._is_over and not self.calls):
            delta.content, self._sent = self._content[self._sent :], len(self._content)
        return delta

    def find_answer(self, text: str, tokens: Sequence[int]) -> int | None:
        """As `add`, but returns where the answer starts in the whole text, once that is known."""
        self.add(text, tokens)
        return self._answer_start

    def _step(self) -> bool:
        """Returns whether there may be more to do."""
        if self._at == len(self._text):
            return False
        if self._channels is None or self._place is Place.ANSWER:
            return self._read_answer()
        if self._place is Place.REASONING:
            return self._read_reasoning(self._channels)
        return self._read_header(self._channels)

    def _read_header(self, channels: Channels) -> bool:
        header = _header(channels, may_reason=self._place is Place.START)
        match = header.match(self._text, self._at, partial=not self._is_over)
        if match and match.partial:
            return False
        if match and self._tokens.is_marker(self._text, match.start("header")):
            self._at, self._follows_marker = match.end(), True
            if match.groupdict().get("reasoning"):
                self._place = Place.REASONING
                return True
        elif channels.next_message and self._text.startswith(channels.next_message, self._at):
            self._at += len(channels.next_message)
        self._place = Place.ANSWER
        if self._answer_start is None:
            self._answer_start = skip_space(self._text, self._at)
        return True

    def _read_reasoning(self, channels: Channels) -> bool:
        end = self._search(_any_of((channels.reasoning_end,)))
        self._delta.reasoning += self._take(end)
        if end is None or end.partial:
            return False
        self._end_message(end, channels)
        return True

    def _read_answer(self) -> bool:
        heads = [(head, syntax) for syntax in self._syntaxes if (head := self._find_call(syntax))]
        head, syntax = min(heads, key=lambda pair: pair[0].start(), default=(None, None))
        channels = self._channels
        end = channels and channels.answer_ends and self._search(_any_of(channels.answer_ends))
        if channels and end and (head is None or end.start() < head.start()):
            self._content += self._take(end)
            if not end.partial:
                self._end_message(end, channels)
            return not end.partial
        self._content += self._take(head)
        if syntax is None or not self._is_over:
            return False
        self._read_calls(syntax)
        return True

    def _read_calls(self, syntax: Syntax) -> None:
        try:
            calls, self._at = syntax.read(self._text, self._at, self._tools, self._is_whole)
        except (ValueError, RecursionError):
            # What looks like a later call could be part of a value of this one.
            self._content += self._take(None)
            return
        self._delta.calls += calls[: self._max_calls]
        self.calls += len(calls[: self._max_calls])
        self._follows_marker = True
        if self.calls == self._max_calls:
            self._at = len(self._text)

    def _end_message(self, end: Any, channels: Channels) -> None:
        """With a header on every message, any of them may be reasoning."""
        self._at, self._follows_marker = end.end(), True
        self._place = Place.START if channels.next_message else Place.AFTER_REASONING

    def _find_call(self, syntax: Syntax) -> Any:
        """A call that is quoted as code is text, and one with no marker must begin a message."""
        if not syntax.marker:
            is_first = self._follows_marker or not self._content.strip()
            start = skip_space(self._text, self._at)
            head = syntax.head.match(self._text, start, partial=not self._is_over)
            return head if is_first and head and head[0] else None
        at = self._at
        while head := self._search(syntax.head, at):
            before = self._content + self._text[self._at : head.start()]
            is_inline_code = before.endswith("`") and not before.endswith("```")
            if not (is_inline_code or len(FENCE.findall(before)) % 2):
                return head
            at = head.start() + 1
        return None

    def _search(self, pattern: Any, at: int | None = None) -> Any:
        """The next match that is markup, or the start of what may become one."""
        at = self._at if at is None else at
        while (match := pattern.search(self._text, at, partial=not self._is_over)) and match[0]:
            if self._tokens.is_marker(self._text, match.start()):
                return match
            at = match.start() + 1
        return None

    def _take(self, before: Any) -> str:
        """The text up to a match, or else all of it."""
        end = before.start() if before else len(self._text)
        text, self._at = self._text[self._at : end], end
        if self._follows_marker:
            text = text.lstrip()
            self._follows_marker = not text
        return text


def place_after(tokenizer: Any, prompt: Sequence[int]) -> Place:
    if (channels := dialect_of(tokenizer).channels) is None:
        return Place.START
    return channels.place_after(tokenizer.decode(list(prompt[-MARKER_TOKENS:])))


def answer_of(tokenizer: Any, prompt: Sequence[int], text: str, tokens: Sequence[int]) -> str:
    """A whole reply without its reasoning. It is empty if the reasoning never ended."""
    reader = ReplyReader(tokenizer, place_after(tokenizer, prompt))
    return reader.add(text, tokens, "end_token").content


class MarkerTokens:
    """Tells a marker's token from the same text spelt in other tokens, which is only text."""

    def __init__(self, tokenizer: Any, ids: Mapping[str, int]) -> None:
        self._tokenizer, self._markers = tokenizer, {id: text for text, id in ids.items()}
        self._since_marker: list[int] = []
        self._counts: Counter[str] = Counter()  # of each marker's text, spelt either way
        self._as_token: dict[str, set[int]] = {text: set() for text in ids}  # by those counts

    def add(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if (marker := self._markers.get(token)) is None:
                self._since_marker.append(token)
                continue
            text, self._since_marker = self._tokenizer.decode(self._since_marker), []
            self._counts.update({other: text.count(other) for other in self._as_token})
            self._as_token[marker].add(self._counts[marker])
            self._counts[marker] += 1

    def is_marker(self, text: str, at: int) -> bool:
        """Markup that has no token of its own counts however it is spelt."""
        for marker, places in self._as_token.items():
            if text.startswith(marker, at):
                return text.count(marker, 0, at) in places
        return True


@cache
def _any_of(markers: tuple[str, ...]) -> Any:
    return regex.compile("|".join(map(regex.escape, markers)))


@cache
def _header(channels: Channels, may_reason: bool) -> Any:
    options = [forms.pattern(start.strip()) for start in channels.answer_starts]
    if may_reason:
        options.insert(0, f"(?P<reasoning>{forms.pattern(channels.reasoning_start.strip())})")
    next_message = regex.escape(channels.next_message)
    header = "|".join(options) or "(?s:.)(?!)"  # which waits for a character, and matches none
    return regex.compile(rf"\s*(?:{next_message})?\s*(?P<header>{header})")
