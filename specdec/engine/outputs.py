"""What decoding leaves behind: raw counters, from which every rate is computed later."""

import html
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from specdec.target import Tap

# Blue and orange, which are told apart with any colour vision, on a light or a dark page.
SHADES = {"accepted": "#0072b24d", "corrected": "#e69f0066", "plain": "transparent"}


class Piece(NamedTuple):
    """Some of the text, and where its token came from."""

    text: str
    kind: str  # "accepted" from a draft, "corrected" in place of a draft's token, or "plain"


class Logprobs(NamedTuple):
    """One position's values, from the raw logits: before any penalty, mask or temperature."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, in that order
    entropy: float  # in nats


@dataclass(frozen=True, slots=True)
class Round:
    """The counts and times of one draft and the pass that verified it, for one sequence.

    `draft_ms` and `verify_ms` are its milliseconds of drafting and of the target's pass. `other_ms`
    covers accepting, committing and detokenising.
    """

    width: int  # what the gate allowed
    drafted: int  # the length of the draft that was verified, or a tree's depth
    rows: int  # the rows that were computed: the anchor, the draft and any scratch rows
    accepted: int  # draft tokens that were emitted
    emitted: int  # accepted + 1, unless the sequence ended on a draft token
    context: int  # tokens in the cache before the pass
    draft_ms: float
    verify_ms: float
    other_ms: float
    notes: dict[str, float] = field(default_factory=dict, hash=False)  # the gate's and the rule's
    # The draft's first choices from the place where it went wrong, if it did.
    rejected: tuple[int, ...] = field(default=(), compare=False)
    # The drafter's, in each accepted token and in the first rejected one, if it gave any.
    confidences: tuple[float, ...] = field(default=(), compare=False, repr=False)

    @property
    def total_ms(self) -> float:
        """The sum of its three times."""
        return self.draft_ms + self.verify_ms + self.other_ms

    @property
    def kinds(self) -> list[str]:
        """Where each emitted token came from, in the words of `Piece.kind`."""
        last = "corrected" if self.rejected else "plain"  # a tree's branch may end above its depth
        return ["accepted"] * self.accepted + [last] * (self.emitted - self.accepted)


@dataclass(frozen=True)
class Generation:
    """One finished answer, with its rounds and its times.

    `prompt_tokens` is the prompt as the target read it, after any chat template.
    """

    text: str  # it leaves out the end token and the stop string
    tokens: list[int]  # these include both
    rounds: list[Round]  # the first token comes from the prefill, and has no round
    finish_reason: str  # "end_token", "stop", "max_tokens", "context", "cancelled" or "error"
    prompt_tokens: list[int]
    prefill_seconds: float  # its share of the passes that held its prompt
    first_token_seconds: float  # the time from its admission, which in a batch is over that share
    cached_tokens: int  # the prompt's tokens that came from a prefix cache
    logprobs: list[Logprobs] = field(repr=False)  # each token's, if they were asked for
    prompt_logprobs: list[Logprobs] = field(repr=False)  # the prompt's, after its first token
    # (tokens - 1, hidden) for each of the engine's `taps`, the prompt's rows included
    taps: dict[Tap, mx.array] = field(repr=False, compare=False)
    pieces: list[Piece] = field(repr=False, compare=False)  # the text, cut by token
    kinds: list[str] = field(repr=False, compare=False)  # each token's `Piece.kind`

    @property
    def decode_seconds(self) -> float:
        """The time of all its rounds, which leaves out the target's prefill."""
        return sum(round.total_ms for round in self.rounds) / 1000

    def _repr_html_(self) -> str:
        def shaded(text: str, kind: str) -> str:
            return (
                f'<span title="{kind}" style="background:{SHADES[kind]}">{html.escape(text)}</span>'
            )

        text = "".join(shaded(*piece) for piece in self.pieces)
        key = " ".join(shaded(kind, kind) for kind in SHADES)
        counts = f"{len(self.tokens)} tokens in {len(self.rounds)} rounds"
        # MathJax leaves the dollar signs inside a <pre> alone.
        return f'<pre style="white-space:pre-wrap">{text}</pre><small>{counts}: {key}</small>'


@dataclass(slots=True)
class Chunk:
    """What one pass added to a sequence: its new `text`, `tokens` and any `logprobs`.

    The chunks' texts join to the whole text.
    """

    text: str
    tokens: list[int]
    round: Round | None  # None for the first token
    result: Generation | None  # set on a sequence's last chunk
    id: int  # the request's, from `Engine.add`
    sample: int  # which of its `n`, from 0
    error: BaseException | None  # what ended the sequence, if it failed
    logprobs: list[Logprobs] = field(repr=False)
    prompt_logprobs: list[Logprobs] = field(repr=False)  # only a first chunk has these
    pieces: list[Piece] = field(repr=False, compare=False)  # the text, cut by token
