"""A request, and each of its samples from the prompt to the last token."""

from collections import abc
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import mlx.core as mx
import numpy as np

from specdec.engine.outputs import Chunk, Generation, Logprobs, Round
from specdec.engine.text import TextStream
from specdec.errors import SpecdecError, check_integer
from specdec.sampling import AcceptRule, DraftSampler, Draws, LogitsProcessor, Sampler, Sampling
from specdec.speculation import Constraint, DraftCursor
from specdec.speculation.cursor import Taps, join_taps
from specdec.speculation.masks import forced_token
from specdec.target import Cache, Prompt, Tap, Target

MAX_SAMPLES, MAX_LOGPROBS = 1024, 256


@dataclass(frozen=True)
class Request:
    """What `Engine.add` takes. `help(specdec.stream)` describes most of the fields."""

    prompt: Prompt
    max_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    sequence_id: str | None = None  # keys the draws; by default the prompt's tokens do
    stop: str | abc.Sequence[str] = ()
    end_tokens: abc.Collection[int] | None = None  # by default the model's
    logits_processors: abc.Sequence[LogitsProcessor] = ()
    constraint: Constraint | None = None  # such as a `Grammar`
    logprobs: int | None = None
    n: int = 1
    template_kwargs: abc.Mapping[str, Any] | None = None
    prompt_logprobs: int | None = None  # as `logprobs`, for the prompt's tokens after its first

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 0)
        check_integer("seed", self.seed, 0)
        check_integer("n", self.n, 1, MAX_SAMPLES)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                check_integer(name, count, 0, MAX_LOGPROBS)
        if not isinstance(self.sampling, Sampling):
            raise SpecdecError("sampling must be a specdec.Sampling.")
        if not isinstance(self.constraint, Constraint | None):
            raise SpecdecError("constraint must be a specdec.Grammar, or a specdec.Constraint.")
        if self.end_tokens is not None and not _holds(self.end_tokens, Integral):
            raise SpecdecError("end_tokens must be a list of token ids.")
        if not _holds(self.logits_processors or (), abc.Callable):
            raise SpecdecError("logits_processors must be a list of functions.")
        if not _holds(self.stop or (), str) or not all(self.stops):
            raise SpecdecError("Each stop string must be text, and not empty.")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


def _holds(items: object, kind: Any) -> bool:
    return isinstance(items, abc.Collection) and all(isinstance(item, kind) for item in items)


class Sequence:
    """One sample of a request."""

    cache: Cache  # set on admission
    cursor: DraftCursor  # set with its first token
    last_logits: tuple[mx.array, int]  # with the row that gave the last token
    mask: np.ndarray  # of the next token, under a constraint

    def __init__(
        self,
        target: Target,
        rule: AcceptRule,
        request: Request,
        prompt: list[int],
        id: int,
        sample: int,
    ) -> None:
        self.request, self.prompt, self.id, self.sample = request, prompt, id, sample
        self.tokens = list(prompt)
        self.unread: mx.array | None = None  # the next token, while its step is in flight
        self.limit = min(len(prompt) + request.max_tokens, target.context_length)
        self.end_tokens = target.end_tokens if request.end_tokens is None else request.end_tokens
        for token in () if request.end_tokens is None else request.end_tokens:
            check_integer("Each of end_tokens", int(token), 0, target.vocab_size - 1)
        self.scores_prompt = request.prompt_logprobs is not None
        has_work = request.max_tokens or self.scores_prompt
        self.finish_reason: str | None = None if has_work else "max_tokens"
        self.error: BaseException | None = None
        self.forks: list[Sequence] = []  # the request's other samples, until the prefill ends

        draws = Draws.for_sequence(request.seed, request.sequence_id, prompt, sample)
        self.sampler = Sampler(target.kernels, request.sampling, draws, request.logits_processors)
        self.compares_probs = rule.compares_probs(self.sampler.is_greedy)
        self.chains_only = "" if target.takes_trees else target.name
        if self.compares_probs:
            self.chains_only = f"accept={rule.name}"
        self.lossy = rule.lossy
        self.continuation: abc.Sequence[int] = ()

        self.rounds: list[Round] = []
        self.forced: list[int] = []  # the places of a grammar's tokens among the last round's
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.choices: list[list[int]] = []  # as `DraftContext` has them
        self.taps: list[Taps] = []  # of the kept rows, for as long as anything needs them
        self.cached_tokens = 0
        self.admitted = self.prefill_seconds = self.first_token_seconds = 0.0
        self.drafter_seconds = 0.0  # drafter time to charge to its next round

        self._target, self._text = target, TextStream(target.tokenizer, prompt, request.stops)
        self._streamed = len(prompt)
        self.constraint: Constraint | None = None
        if request.constraint is not None:
            self.constraint = request.constraint.start(target, self.end_tokens)
            self.mask = self._next_mask(self.constraint)

    @property
    def prefilling(self) -> bool:
        return len(self.tokens) == len(self.prompt)

    @property
    def context(self) -> int:
        return self.cache.length

    @property
    def room(self) -> int:
        """The tokens that may follow the anchor."""
        return self.limit - self.context - 1

    @property
    def max_width(self) -> int:
        """A round emits one token more than it accepts. Forced tokens need no drafter."""
        is_forced = self.constraint is not None and forced_token(self.mask) is not None
        return 0 if is_forced else self.room - 1

    @property
    def has_news(self) -> bool:
        return bool(self.finish_reason) or len(self.tokens) > self._streamed

    def read_tokens(self) -> list[int]:
        return self.tokens if self.unread is None else [*self.tokens, int(self.unread)]

    def read_entropy(self) -> float:
        logits, row = self.last_logits
        return float(self._target.kernels.entropy(logits[row : row + 1]))

    def draft_sampler(self) -> Sampler:
        draws_apart = self.compares_probs and not self.sampler.is_greedy
        return DraftSampler(self.sampler, self.tokens) if draws_apart else self.sampler

    def emit(self, tokens: abc.Iterable[int]) -> list[int]:
        """Appends tokens until one ends the sequence, and returns those that it took."""
        start, self.unread = len(self.tokens), None
        if not self.request.max_tokens:  # only its prompt was to be scored
            self.finish_reason, tokens = "max_tokens", ()
        for token in tokens:
            if self.constraint is not None and not self.mask[token]:
                raise SpecdecError(
                    f"Token {token} was chosen, but the grammar forbids it. "
                    "Check the acceptance rule and any logits processors."
                )
            self.tokens.append(token)
            self.finish_reason = self._reason_to_stop(token) or self.finish_reason
            if self.finish_reason:
                break
            if self.constraint is not None:
                self.constraint.advance(token)
                self.mask = self._next_mask(self.constraint)
        return self.tokens[start:]

    def fail(self, error: BaseException) -> None:
        for sequence in (self, *self.forks):
            sequence.finish_reason, sequence.error = "error", sequence.error or error

    def chunk(self, taps: abc.Sequence[Tap]) -> Chunk:
        """All that is new since the last chunk."""
        first, tokens = self._streamed - len(self.prompt), self.tokens[self._streamed :]
        self._streamed = len(self.tokens)
        # Each chunk but the first has a round, unless the sequence was cut off before it ended.
        has_round = (
            tokens and self.rounds and self.rounds[-1].context == first + len(self.prompt) - 1
        )
        round = self.rounds[-1] if has_round else None
        kinds = round.kinds if round else ["plain"] * len(tokens)
        for place in self.forced if round else ():
            kinds[place] = "plain"
        pieces = self._text.take(kinds, final=bool(self.finish_reason))
        error, self.error = self.error, None  # its traceback holds this sequence
        return Chunk(
            text="".join(piece.text for piece in pieces),
            tokens=tokens,
            round=round,
            result=self._result(self.finish_reason, taps) if self.finish_reason else None,
            id=self.id,
            sample=self.sample,
            error=error,
            logprobs=self.logprobs[first:],
            prompt_logprobs=[] if first else self.prompt_logprobs,
            pieces=pieces,
        )

    def _result(self, finish_reason: str, taps: abc.Sequence[Tap]) -> Generation:
        joined = join_taps(self.taps, taps) if self.taps and finish_reason != "error" else {}
        mx.eval(joined)  # which frees the passes' arrays
        return Generation(
            text=self._text.text,
            tokens=self.tokens[len(self.prompt) :],
            rounds=self.rounds,
            finish_reason=finish_reason,
            prompt_tokens=self.prompt,
            prefill_seconds=self.prefill_seconds,
            first_token_seconds=self.first_token_seconds,
            cached_tokens=self.cached_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            taps=joined,
            pieces=self._text.pieces,
            kinds=self._text.kinds,
        )

    def _next_mask(self, constraint: Constraint) -> np.ndarray:
        mask, size = constraint.mask(), self._target.vocab_size
        if not isinstance(mask, np.ndarray) or mask.dtype != bool or mask.shape != (size,):
            raise SpecdecError(f"A constraint's mask must be a NumPy array of {size} booleans.")
        if not mask.any():
            raise SpecdecError("The grammar allows no token here. Loosen it, or simplify it.")
        return mask.copy()

    def _reason_to_stop(self, token: int) -> str | None:
        if token in self.end_tokens:
            return "end_token"
        self._text.add(token)
        if self._text.stopped:
            return "stop"
        if len(self.tokens) - len(self.prompt) == self.request.max_tokens:
            return "max_tokens"
        return None if len(self.tokens) < self.limit else "context"
