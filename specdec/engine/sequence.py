"""One request, from its prompt to its last token."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from specdec.engine.gating import Watch
from specdec.engine.records import Chunk, Generation, Piece, Round
from specdec.engine.text import TextStream
from specdec.errors import SpecdecError, check_integer
from specdec.sampling import Draws, LogitsProcessor, Sampler, Sampling
from specdec.target import Tap, Target


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    sequence_id: str | None = None  # keys the draws; by default the prompt's tokens do
    stop: Sequence[str] = ()
    end_tokens: Collection[int] | None = None  # by default the model's
    logits_processors: Sequence[LogitsProcessor] = ()

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 0)
        check_integer("seed", self.seed, 0)
        if not isinstance(self.end_tokens, Collection | None):
            raise SpecdecError("end_tokens must be a list of token ids.")
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise SpecdecError("Each stop string must be text, and not empty.")


class Decoding:
    """The state of a request that is being decoded."""

    def __init__(self, target: Target, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.tokens = list(request.prompt)
        self.cache = target.new_cache()
        draws = Draws.for_sequence(request.seed, request.sequence_id, request.prompt)
        self.sampler = Sampler(target.kernels, request.sampling, draws, request.logits_processors)
        self.finish_reason: str | None = None if request.max_tokens else "max_tokens"
        self.rounds: list[Round] = []
        self.prefill_seconds = self.first_token_seconds = 0.0

        # What `Drafting` keeps for this sequence.
        self.width = 0
        self.planned_at: int | None = None  # the context length that `width` was chosen for
        self.gate_state: Any = None
        self.watch = Watch()
        self.draft_sampler = self.sampler
        self.drafter_started = False
        self.drafter_state: Any = None
        self.continuation: Sequence[int] = ()
        self.unreported: list[tuple[slice, dict[Tap, mx.array]]] = []  # kept rows, with their taps

        self._end_tokens = target.end_tokens if request.end_tokens is None else request.end_tokens
        self._limit = min(len(request.prompt) + request.max_tokens, target.context_length)
        self._text = TextStream(target.tokenizer, request.prompt, request.stop)
        self._streamed, self._shown = len(self.tokens), 0  # tokens, and characters
        self._kinds: list[str] = []
        self._pieces: list[Piece] = []

    @property
    def prefilling(self) -> bool:
        return self.cache.length < len(self.request.prompt)

    @property
    def room(self) -> int:
        """The tokens that may follow the one which the next pass starts from."""
        return self._limit - self.cache.length - 1

    def emit(self, tokens: Iterable[int]) -> list[int]:
        """Appends tokens until one ends the sequence, and returns those that it took."""
        start = len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            self.finish_reason = self._reason_to_stop(token)
            if self.finish_reason:
                break
        return self.tokens[start:]

    def chunk(self, round: Round | None) -> Chunk:
        """All that is new since the last chunk."""
        tokens, self._streamed = self.tokens[self._streamed :], len(self.tokens)
        self._kinds += round.kinds if round else ["plain"]
        if self.finish_reason:
            self._text.finish()
        text, result = self._text.take(), None
        self._pieces += (pieces := self._cut(self._shown + len(text)))
        if self.finish_reason:
            prompt = self.request.prompt
            result = Generation(
                text=self._text.text,
                tokens=self.tokens[len(prompt) :],
                rounds=self.rounds,
                finish_reason=self.finish_reason,
                prompt_tokens=prompt,
                prefill_seconds=self.prefill_seconds,
                first_token_seconds=self.first_token_seconds,
                pieces=self._pieces,
            )
        return Chunk(text, tokens, round, result, self.index, pieces)

    def _cut(self, end: int) -> list[Piece]:
        """The text up to `end` that has not been shown, by the token that completed it."""
        ends, pieces = self._text.ends, []
        while (start := self._shown) < end:
            token = bisect_right(ends, start, hi=len(ends) - 1)  # a stop string cuts the last short
            self._shown = end if token == len(ends) - 1 else min(end, ends[token])
            pieces.append(Piece(self._text.text[start : self._shown], self._kinds[token]))
        return pieces

    def _reason_to_stop(self, token: int) -> str | None:
        if token in self._end_tokens:
            return "end_token"
        self._text.add(token)
        if self._text.stopped:
            return "stop"
        if len(self.tokens) - len(self.request.prompt) == self.request.max_tokens:
            return "max_tokens"
        return None if len(self.tokens) < self._limit else "context"
