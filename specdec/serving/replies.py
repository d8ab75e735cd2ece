"""Writes the engine's chunks in OpenAI's forms. A whole answer is treated as one large chunk."""

import codecs
import secrets
import string
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from specdec.chat.calls.literals import write_json
from specdec.chat.calls.syntax import Call
from specdec.engine import Chunk, Generation, Logprobs, Request
from specdec.engine.grammar import token_bytes
from specdec.serving.bodies import ChatBody, CompletionBody
from specdec.serving.chats import Chat
from specdec.serving.privacy import public_name
from specdec.serving.requests import completion_requests
from specdec.target import Target

Json = dict[str, Any]
FINISH_REASONS = {"end_token": "stop", "stop": "stop", "max_tokens": "length", "context": "length"}
MIN_LOGPROB = -9999.0  # JSON has no infinity
UTF8_DECODER = codecs.getincrementaldecoder("utf-8")
ID_CHARACTERS = string.ascii_letters + string.digits


class Reply(ABC):
    """To one body. Its choices are numbered by prompt, and then by sample."""

    prefix: ClassVar[str]  # its id starts with this
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, target: Target, requests: list[Request], streams: bool) -> None:
        self.requests, self.streams, self._tokenizer = requests, streams, target.tokenizer
        self.id = f"{self.prefix}-{uuid.uuid4().hex}"
        kind = self.chunk_object if streams else self.whole_object
        self._head = {"id": self.id, "object": kind, "created": int(time.time())}
        self._head["model"] = public_name(target.name)
        self._started: set[int] = set()
        self._tokens = self._cached = 0
        self._spell = None if requests[0].logprobs is None else token_bytes(target)

    def choice(self, index: int, chunk: Chunk) -> Json:
        result, is_first = chunk.result, index not in self._started
        part = chunk if self.streams or result is None else result
        self._started.add(index)
        self._tokens += len(part.tokens)
        prompt, sample = divmod(index, self.requests[0].n)
        self._cached += result.cached_tokens if result and not sample else 0
        reason = FINISH_REASONS[result.finish_reason] if result else None
        fields = self._fields(index, self.requests[prompt], part, is_first, result)
        return {"index": index, "logprobs": None, "finish_reason": reason} | fields

    def body(self, choices: list[Json], with_usage: bool) -> Json:
        return self._head | {"choices": choices} | ({"usage": self._usage()} if with_usage else {})

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

    @abstractmethod
    def _fields(
        self,
        index: int,
        request: Request,
        part: Chunk | Generation,
        is_first: bool,
        result: Generation | None,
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
        self._decoders: dict[int, Any] = defaultdict(lambda: UTF8_DECODER("replace"))

    def _fields(
        self,
        index: int,
        request: Request,
        part: Chunk | Generation,
        is_first: bool,
        result: Generation | None,
    ) -> Json:
        echo, prompt = "", []
        if is_first and self._body.echo:
            given, prompt = self._body.prompts[index // request.n], cast(list[int], request.prompt)
            echo = given if isinstance(given, str) else self._tokenizer.decode(prompt)
        if request.logprobs is None:
            return {"text": echo + part.text}
        answer, unscored = [score.token for score in part.logprobs], prompt[:1]
        scores = [*part.prompt_logprobs, *part.logprobs] if prompt else part.logprobs
        self._offsets[index] += len(echo)
        offsets = self._find_in_echo(prompt, echo) + [self._advance(index, t) for t in answer]
        logprobs = {
            "tokens": [self._name(token) for token in [*prompt, *answer]],
            "token_logprobs": [None] * len(unscored) + [_finite(s.logprob) for s in scores],
            "top_logprobs": [None] * len(unscored) + [self._top(score) for score in scores],
            "text_offset": offsets,
        }
        return {"text": echo + part.text, "logprobs": logprobs}

    def _find_in_echo(self, prompt: list[int], echo: str) -> list[int]:
        """A tokenizer may add what the text lacks: a start token, or a space before a word."""
        decoder, offsets, at = UTF8_DECODER("replace"), [], 0
        special = set(self._tokenizer.all_special_ids)
        for token in prompt:
            offsets.append(at)
            text = decoder.decode(self._bytes(token))
            if not echo.startswith(text, at):
                text = "" if token in special else text.removeprefix(" ")
            at = min(at + len(text), len(echo))
        return offsets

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
        chat = Chat(body, target, defaults)
        super().__init__(target, [chat.request], body.stream)
        self._readers = [chat.new_reader() for _ in range(body.n)]

    def _fields(
        self,
        index: int,
        request: Request,
        part: Chunk | Generation,
        is_first: bool,
        result: Generation | None,
    ) -> Json:
        reader = self._readers[index]
        delta = reader.add(part.text, part.tokens, result.finish_reason if result else None)
        calls = [_as_tool_call(call) for call in delta.calls]
        if self.streams:  # all the calls come in the last chunk
            calls = [{"index": number} | call for number, call in enumerate(calls)]
        parts = {"content": delta.content, "reasoning": delta.reasoning, "tool_calls": calls}
        message: Json = {name: value for name, value in parts.items() if value}
        if is_first:
            is_only_calls = calls and not self.streams
            message = {"role": "assistant", "content": None if is_only_calls else ""} | message
        fields: Json = {"delta" if self.streams else "message": message}
        if request.logprobs is not None:
            fields["logprobs"] = {"content": self._logprobs(part.logprobs)}
        if calls and result and FINISH_REASONS[result.finish_reason] == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _logprobs(self, scores: Sequence[Logprobs]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            spelling = {"token": self._name(token), "bytes": list(self._bytes(token))}
            return spelling | {"logprob": _finite(logprob)}

        return [
            entry(s.token, s.logprob) | {"top_logprobs": [entry(*pair) for pair in s.top.items()]}
            for s in scores
        ]


def _as_tool_call(call: Call) -> Json:
    """Its id has nine characters, which every template takes."""
    id = "".join(secrets.choice(ID_CHARACTERS) for _ in range(9))
    function = {"name": call.name, "arguments": write_json(call.arguments)}
    return {"id": id, "type": "function", "function": function}


def _finite(logprob: float) -> float:
    return max(MIN_LOGPROB, logprob)
