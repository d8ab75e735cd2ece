"""A sequence's tokens, and all that decides where they end."""

from collections.abc import Collection, Iterable

import mlx.core as mx
import numpy as np

from specdec.engine.outputs import Logprobs, Piece, Round
from specdec.engine.request import Request
from specdec.engine.text import TextStream
from specdec.errors import SpecdecError, check_integer
from specdec.speculation import Constraint
from specdec.speculation.masks import forced_token
from specdec.target import Target

FREE_RUN = 6  # after so many tokens that a grammar left open, the next is seldom forced


class Transcript:
    """The text of one sequence. Only its methods change it."""

    mask: np.ndarray  # (vocabulary,): the tokens that may come next, if there is a constraint

    def __init__(
        self, target: Target, request: Request, prompt: list[int], prompt_logprobs: list[Logprobs]
    ) -> None:
        """A request's samples share the one list of `prompt_logprobs`."""
        self.prompt = prompt
        self.tokens = list(prompt)
        self.unread: mx.array | None = None  # the next token, while its step is in flight
        self.streamed = len(prompt)  # how many tokens the caller has seen
        self.limit = min(len(prompt) + request.max_tokens, target.context_length)
        self.end_tokens: Collection[int] = target.end_tokens
        if request.end_tokens is not None:
            self.end_tokens = request.end_tokens
            for token in self.end_tokens:
                check_integer("Each of end_tokens", int(token), 0, target.vocab_size - 1)
        has_work = request.max_tokens or request.prompt_logprobs is not None
        self.finish_reason: str | None = None if has_work else "max_tokens"
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs = prompt_logprobs
        self.choices: list[list[int]] = []  # the target's best tokens at each place of the output
        finder = request.answer_finder() if request.answer_finder else None
        self.stream = TextStream(target.tokenizer, prompt, request.stops, finder)
        self._max_tokens = request.max_tokens
        self._vocab_size = target.vocab_size
        self._forced: list[int] = []
        self._free_run = 0
        self.constraint: Constraint | None = None
        if request.constraint is not None:
            self.constraint = request.constraint.start(target, self.end_tokens)
            self.mask = self._next_mask(self.constraint)

    @property
    def is_prefilling(self) -> bool:
        return len(self.tokens) == len(self.prompt)

    @property
    def may_be_forced(self) -> bool:
        """Whether a grammar may well force the token after next, which could then share a pass."""
        return self.constraint is not None and self._free_run < FREE_RUN

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def is_whole(self) -> bool:
        """Whether the answer came to its own end, short of its limit."""
        return self.finish_reason in ("end_token", "stop") and len(self.tokens) < self.limit

    @property
    def has_news(self) -> bool:
        return bool(self.finish_reason) or len(self.tokens) > self.streamed

    def expect(self, token: mx.array) -> None:
        """Holds the next token unevaluated, until `emit` is given its value."""
        self.unread = token

    def emit(self, tokens: Iterable[int]) -> list[int]:
        """Appends tokens until one ends the sequence, and returns those that it took."""
        start = len(self.tokens)
        self.unread = None
        if not self._max_tokens:  # the request only wanted its prompt scored
            self.finish_reason = "max_tokens"
            return []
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

    def annotate(
        self, logprobs: Iterable[Logprobs], choices: Iterable[list[int]], forced: list[int]
    ) -> None:
        """Describes the tokens just emitted. `forced` has the places of a grammar's among them."""
        self.logprobs += logprobs
        self.choices += choices
        self._forced = forced

    def score_prompt(self, logprobs: Iterable[Logprobs]) -> None:
        self.prompt_logprobs += logprobs

    def end(self, reason: str) -> None:
        self.finish_reason = reason

    def take_pieces(self, round: Round | None) -> list[Piece]:
        """The text that the caller has not seen, which `round` gave if any did."""
        kinds = ["plain"] * (len(self.tokens) - self.streamed)
        if round:
            kinds = round.kinds
            for place in self._forced:
                kinds[place] = "plain"
        self.streamed = len(self.tokens)
        return self.stream.take(kinds, final=bool(self.finish_reason))

    def _next_mask(self, constraint: Constraint) -> np.ndarray:
        mask, size = constraint.mask(), self._vocab_size
        if not isinstance(mask, np.ndarray) or mask.dtype != bool or mask.shape != (size,):
            raise SpecdecError(f"A constraint's mask must be a NumPy array of {size} booleans.")
        if not mask.any():
            raise SpecdecError("The grammar allows no token here. Loosen it, or simplify it.")
        self._free_run = self._free_run + 1 if forced_token(mask) is None else 0
        return mask.copy()

    def _reason_to_stop(self, token: int) -> str | None:
        if token in self.end_tokens:
            return "end_token"
        self.stream.add(token)
        if self.stream.stopped:
            return "stop"
        if self.answered == self._max_tokens:
            return "max_tokens"
        return None if len(self.tokens) < self.limit else "context"
