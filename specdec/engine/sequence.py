"""One sample of a request, from its prompt to its last token."""

from collections import abc

import mlx.core as mx

from specdec.engine.memory import Memory
from specdec.engine.outputs import Chunk, Generation, Logprobs
from specdec.engine.request import Request
from specdec.engine.timing import Times
from specdec.engine.transcript import Transcript
from specdec.sampling import AcceptRule, DraftSampler, Draws, Sampler, TreeRule
from specdec.speculation.masks import forced_token
from specdec.target import Tap, Target


class Sequence:
    """Its settings are fixed. What a round changes belongs to its `text`, `memory` or `times`."""

    def __init__(
        self,
        target: Target,
        rule: AcceptRule,
        request: Request,
        prompt: list[int],
        id: int,
        first: "Sequence | None" = None,
        continuation: abc.Sequence[int] = (),
    ) -> None:
        """A request's later samples wait among the forks of its `first`, and share its prefill."""
        self.request, self.id, self.continuation = request, id, continuation
        self.sample: int = len(first.forks) + 1 if first else 0
        self.scores_prompt = request.prompt_logprobs is not None
        number = request.first_sample + self.sample
        draws = Draws.for_sequence(request.seed, request.sequence_id, prompt, number)
        self.sampler = Sampler(
            target.kernels, request.sampling, draws, request.logits_processors, len(prompt)
        )
        self.compares_probs = rule.compares_probs(self.sampler.is_greedy)
        self.lossy = rule.lossy
        self.chains_only = "" if target.takes_trees else target.name
        self._draws_siblings = not isinstance(rule, TreeRule) or rule.draws_siblings
        if self.compares_probs and not isinstance(rule, TreeRule):
            self.chains_only = f"accept={rule.name}"
        self._kernels, self.context_length = target.kernels, target.context_length

        prompt_logprobs: list[Logprobs] = first.text.prompt_logprobs if first else []
        self.text: Transcript = Transcript(target, request, prompt, prompt_logprobs)
        self.memory = Memory(request.prefix_scope)
        self.times = Times()
        self.error: BaseException | None = None
        self.forks: list[Sequence] = []
        if first:
            first.forks.append(self)

    @property
    def cache_length(self) -> int:
        return self.memory.cache.length

    @property
    def max_depth(self) -> int:
        """The deepest draft that fits. A round emits one token more than it accepts."""
        return self.text.limit - self.memory.cache.length - 2

    @property
    def max_width(self) -> int:
        """As `max_depth`, but a token that a grammar forces needs no drafter."""
        is_forced = self.text.constraint is not None and forced_token(self.text.mask) is not None
        return 0 if is_forced else self.max_depth

    def read_tokens(self) -> list[int]:
        text = self.text
        return text.tokens if text.unread is None else [*text.tokens, int(text.unread)]

    def read_entropy(self) -> float:
        logits, row = self.memory.last_logits
        return float(self._kernels.entropy(logits[row : row + 1]))

    def draft_sampler(self) -> Sampler:
        if self.sampler.is_greedy or not self.compares_probs:
            return self.sampler
        return DraftSampler(self.sampler, self.text.tokens, self._draws_siblings)

    def fork(self) -> list["Sequence"]:
        """Starts the request's other samples from this one's prompt, and returns them."""
        for sequence in self.forks:
            sequence.memory.copy(self.memory)
        forks, self.forks = self.forks, []
        return forks

    def fail(self, error: BaseException) -> None:
        for sequence in (self, *self.forks):
            sequence.text.end("error")
            sequence.error = sequence.error or error

    def chunk(self, taps: abc.Sequence[Tap]) -> Chunk:
        """All that is new since the last chunk."""
        text = self.text
        tokens = text.tokens[text.streamed :]
        answered = text.streamed - len(text.prompt)
        # Each chunk but the first has a round, unless the sequence was cut off before it ended.
        round = self.times.round_from(text.streamed - 1)
        pieces = text.take_pieces(round)
        error, self.error = self.error, None  # the error's traceback holds this sequence
        return Chunk(
            text="".join(piece.text for piece in pieces),
            tokens=tokens,
            round=round,
            result=self._result(text.finish_reason, taps) if text.finish_reason else None,
            id=self.id,
            sample=self.sample,
            error=error,
            logprobs=text.logprobs[answered:],
            prompt_logprobs=[] if answered else text.prompt_logprobs,
            pieces=pieces,
        )

    def _result(self, finish_reason: str, taps: abc.Sequence[Tap]) -> Generation:
        text = self.text
        states = {} if finish_reason == "error" else self.memory.taps(taps)
        mx.eval(states)  # this frees the passes' arrays
        return Generation(
            text=text.stream.text,
            tokens=text.tokens[len(text.prompt) :],
            rounds=self.times.rounds,
            finish_reason=finish_reason,
            prompt_tokens=text.prompt,
            prefill_seconds=self.times.prefill_seconds,
            first_token_seconds=self.times.first_token_seconds,
            cached_tokens=self.memory.cached_tokens,
            logprobs=text.logprobs,
            prompt_logprobs=text.prompt_logprobs,
            taps=states,
            pieces=text.stream.pieces,
            kinds=text.stream.kinds,
        )
