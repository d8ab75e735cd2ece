"""Writes the engine's chunks in OpenAI's forms. A whole answer is treated as one large chunk."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from specdec.engine import Chunk, Generation, Logprobs, Request
from specdec.engine.grammar import token_bytes
from specdec.serving.bodies import ChatBody, CompletionBody
from specdec.serving.messages import MessageParser
from specdec.serving.requests import chat_requests, completion_requests
from specdec.target import Target

Json = dict[str, Any]
FINISH_REASONS = {"end_token": "stop", "stop": "stop", "max_tokens": "length", "context": "length"}
MIN_LOGPROB = -9999.0  # JSON has no infinity


class Reply(ABC):
    """To one body. Its choices are numbered by prompt, and then by sample."""

    prefix: ClassVar[str]  # of its id
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, target: Target, requests: list[Request], streams: bool) -> None:
        self.requests, self.streams, self._tokenizer = requests, streams, target.tokenizer
        self.id = f"{self.prefix}-{uuid.uuid4().hex}"
        kind = self.chunk_object if streams else self.whole_object
        self._head = {"id": self.id, "object": kind, "created": int(time.time())}
        self._head["model"] = target.name
        self._started: set[int] = set()
        self._tokens = self._cached = 0
        self._spell = None if requests[0].logprobs is None else token_bytes(target)

    def choice(self, index: int, chunk: Chunk) -> Json:
        result, is_first = chunk.result, index not in self._started
        part = chunk if self.streams or result is None else result
        self._started.add(index)
        self._tokens += len(part.tokens)
        self._cached += result.cached_tokens if result and not chunk.sample else 0
        reason = FINISH_REASONS[result.finish_reason] if result else None
        request = self.requests[index // self.requests[0].n]
        own = self._fields(index, request, part, is_first, reason)
        return {"index": index, "logprobs": None, "finish_reason": reason} | own

    def body(self, choices: list[Json], with_usage: bool) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        return self._head | {"choices": choices} | ({"usage": usage} if with_usage else {})

    @abstractmethod
    def _fields(
        self,
        index: int,
        request: Request,
        part: Chunk | Generation,
        is_first: bool,
        reason: str | None,
    ) -> Json: ...

    def _bytes(self, token: int) -> bytes:
        assert self._spell is not None
        return self._spell([token])

    def _name(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it, so that no two tokens look alike."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


class CompletionReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, target: Target, defaults: Request) -> None:
        super().__init__(target, completion_requests(body, target, defaults), body.stream)
        self._body = body
        self._offsets: dict[int, int] = defaultdict(int)  # characters so far, by choice
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders: dict[int, Any] = defaultdict(lambda: decoder("replace"))

    def _fields(
        self,
        index: int,
        request: Request,
        part: Chunk | Generation,
        is_first: bool,
        reason: str | None,
    ) -> Json:
        text, scores, unscored = part.text, part.logprobs, []
        if is_first and self._body.echo:
            given, tokens = self._body.prompts[index // request.n], cast(list[int], request.prompt)
            text = (given if isinstance(given, str) else self._tokenizer.decode(tokens)) + text
            scores, unscored = [*part.prompt_logprobs, *scores], tokens[:1]
        if request.logprobs is None:
            return {"text": text}
        tokens = [*unscored, *(score.token for score in scores)]
        logprobs = {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [None] * len(unscored) + [_finite(s.logprob) for s in scores],
            "top_logprobs": [None] * len(unscored) + [self._top(score) for score in scores],
            "text_offset": [self._advance(index, token) for token in tokens],
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, score: Logprobs) -> dict[str, float]:
        """With the token itself. Of two tokens that are spelt alike, the likelier stands."""
        top: dict[str, float] = {}
        for token, logprob in [*score.top.items(), (score.token, score.logprob)]:
            top.setdefault(self._name(token), _finite(logprob))
        return top

    def _advance(self, index: int, token: int) -> int:
        start = self._offsets[index]
        self._offsets[index] += len(self._decoders[index].decode(self._bytes(token)))
        return start


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, target: Target, defaults: Request) -> None:
        super().__init__(target, chat_requests(body, target, defaults), body.stream)
        request, tools = self.requests[0], body.offered_tools
        self._parsers = [MessageParser(target.tokenizer, request, tools) for _ in range(body.n)]

    def _fields(
        self,
        index: int,
        request: Request,
        part: Chunk | Generation,
        is_first: bool,
        reason: str | None,
    ) -> Json:
        parser = self._parsers[index]
        message = parser.add(part.text, final=reason is not None)
        if not self.streams:
            for call in message.get("tool_calls", ()):
                del call["index"]
        if is_first:
            is_only_calls = parser.calls and not self.streams
            message = {"role": "assistant", "content": None if is_only_calls else ""} | message
        fields: Json = {"delta" if self.streams else "message": message}
        if request.logprobs is not None:
            fields["logprobs"] = {"content": self._logprobs(part.logprobs)}
        if parser.calls and reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _logprobs(self, scores: Sequence[Logprobs]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            spelling = {"token": self._name(token), "bytes": list(self._bytes(token))}
            return spelling | {"logprob": _finite(logprob)}

        return [
            entry(s.token, s.logprob) | {"top_logprobs": [entry(*own) for own in s.top.items()]}
            for s in scores
        ]


def _finite(logprob: float) -> float:
    return max(MIN_LOGPROB, logprob)
