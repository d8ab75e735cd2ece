"""What decoding leaves behind: raw counters, from which every rate is computed later."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Round:
    """One sequence's part in one pass after its prefill."""

    width: int  # what the gate allowed
    drafted: int  # what the drafter proposed and the gate kept; of a tree, its depth
    rows: int  # verified: the anchor and the draft
    accepted: int  # draft tokens that were emitted
    emitted: int  # accepted + 1, unless the sequence ended on a draft token
    context: int  # tokens in the cache before the pass
    draft_ms: float
    verify_ms: float
    other_ms: float
    notes: dict[str, float] = field(default_factory=dict, hash=False)  # the gate's and the rule's

    @property
    def total_ms(self) -> float:
        return self.draft_ms + self.verify_ms + self.other_ms


@dataclass(frozen=True)
class Generation:
    text: str  # without the end token or the stop string
    tokens: list[int]  # with them
    rounds: list[Round]  # the first token comes from the prefill, and has no round
    finish_reason: str  # "end_token", "stop", "max_tokens" or "context"
    prompt_tokens: list[int]
    prefill_seconds: float  # its share of the passes that held its prompt
    first_token_seconds: float  # from its admission; longer than that share only in a batch

    @property
    def decode_seconds(self) -> float:
        return sum(round.total_ms for round in self.rounds) / 1000


@dataclass(frozen=True)
class Chunk:
    """What one pass added to a sequence. The chunks' texts join to the whole text."""

    text: str
    tokens: list[int]
    round: Round | None  # None for the first token
    result: Generation | None  # set on a sequence's last chunk
    index: int = 0  # of the request
