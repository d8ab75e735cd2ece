"""What a drafter, a gate or a constraint derives from, and all that it is handed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import mlx.core as mx
import numpy as np

from specdec.errors import check_integer
from specdec.options.plugins import Plugin
from specdec.sampling import Sampler
from specdec.target import Cache, Tap, Target

MAX_WIDTH = MAX_BEAM = 255

Features = Mapping[str, Sequence[float]]  # named values for each token of a draft
GoesOn = Callable[[Features], bool]
Method = TypeVar("Method", bound=Callable[..., Any])

_optional_methods: set[object] = set()


def optional(method: Method) -> Method:
    """Marks a base class's method that counts as absent, until a subclass defines it."""
    _optional_methods.add(method)
    return method


def defines(instance: object, name: str) -> bool:
    method = getattr(instance, name, None)
    return method is not None and getattr(method, "__func__", None) not in _optional_methods


class Stateful(Plugin):
    """Whatever is learned across prompts lives on `self`, and goes through these two methods."""

    @optional
    def state_dict(self) -> dict[str, Any]:
        """All that it has learned: arrays, numbers and text, in dicts, lists and tuples.

        The tuner, warm-ups and checks put it back afterwards, and a run saves it to resume from.
        """
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Replaces all that it has learned. `saved` is its own to keep."""


@dataclass(frozen=True)
class Branching:
    """How a gate's trees are to grow."""

    children: int = 4  # each node that is continued gets so many
    # If set, a tree is the drafter's so many likeliest paths, as EAGLE-2's is. None of it is
    # sampled, the first choices get no favour, and no path is too unlikely.
    likeliest: int = 0


@dataclass(frozen=True)
class DraftContext:
    """A drafter's view of one sequence, which `Drafter.start` is given.

    The first `prompt_length` of its `tokens` are the prompt. Draw through `sampler` to share the
    target's random noise, so that the two agree more often.
    """

    # The prompt and the output so far. The engine appends to it; never change it. Its last token,
    # the anchor, has not been through the target yet, and a draft continues from there.
    tokens: Sequence[int]
    prompt_length: int
    sampler: Sampler
    continuation: Sequence[int] = ()  # plain decoding's output, if `needs_continuation`
    # Set if the gate may end a draft early. A drafter that works a step at a time can call it with
    # the features so far, and stop if it says no.
    goes_on: GoesOn | None = None
    features: tuple[str, ...] = ()  # the names that the gate wants beside "confidence"
    reuses_prefixes: bool = False  # the engine has a prefix cache, so a drafter may keep one too
    # For each token of the output, the target's `top_choices` best ids there, in rising order.
    choices: Sequence[Sequence[int]] = ()
    # If `reads_cache`: the target's own, which holds every token but the anchor. Feed it rows only
    # inside `Cache.view`.
    cache: Cache | None = None
    prefix_scope: str = ""  # a drafter must reuse no cache from a sequence of another scope
    branching: Branching = Branching()  # the gate's, for `propose_trees`


@dataclass(frozen=True)
class Draft:
    """What a drafter proposes to follow the anchor, which is the text's last token.

    `tokens` are the target's ids. They form a chain, unless `parents` makes them a tree: `Draft([a,
    b, c], parents=[-1, -1, 0])` offers "a c" and "b". Tokens deeper than the round's width are
    dropped. An empty `Draft()` makes the round a plain step.
    """

    tokens: Sequence[int] | mx.array = ()
    # Named values for the gate, one for each token. "confidence" is the probability that the
    # token is accepted if those before it are.
    features: Mapping[str, Sequence[float] | mx.array] = field(default_factory=dict)
    # For a tree: each token's parent, an earlier token or -1. List a first choice first.
    parents: Sequence[int] | None = None
    # Promises that each token is what `context.sampler.draw` gave, and that none was dropped for
    # its value. A rule such as `ratio` can then use its distribution, and accept it more often.
    # A tree's come from `draw_siblings`, and a gate keeps a start of their list. So siblings keep
    # the order drawn, and a node's place in the list depends only on the tokens before it.
    drawn: bool = False
    # Says that the drafter skipped its costly work, and never asked `goes_on`. A trace records this
    # as the feature "spared", and a replay then charges nothing for the draft.
    spared: bool = False
    # A static draft is verified whole or not at all. A tree from `propose` is always static.
    static: bool = False
    # Rows to compute below the anchor, for `on_verify` to read. They are no candidates, so the
    # width does not limit them and none is ever emitted. They make the draft static.
    scratch: "Draft | None" = None

    def edges(self) -> list[tuple[int, int]]:
        """Each token's parent, and the token."""
        tokens = np.asarray(self.tokens, np.int64).tolist()
        parents = range(-1, len(tokens) - 1) if self.parents is None else self.parents
        return list(zip(parents, tokens, strict=True))


@dataclass(frozen=True)
class Verification:
    """What `Drafter.on_verify` is shown: each row of a sequence in one pass, rejected ones too.

    A row is one token of the pass. `tokens`, `parents`, `logits` and each of the drafter's `taps`
    have an entry for every row. The gate may have cut or reordered the draft, so use `rows_of` to
    find the row of a drafted token.
    """

    tokens: Sequence[int]  # row 0 is the anchor; then come the draft and any scratch rows
    parents: Sequence[int]  # each row's parent row; the anchor's is -1
    logits: mx.array  # (rows, vocabulary) for the token after each row, with no mask or filter
    taps: Mapping[Tap, mx.array]  # (rows, hidden) each
    path: Sequence[int]  # the rows that were kept

    def rows_of(self, draft: Draft) -> list[int | None]:
        """The row of each node of this round's draft, or of its `scratch`. None if it got none."""
        edges = zip(self.parents, self.tokens, strict=True)
        row_of: dict[tuple[int | None, int], int] = {edge: row for row, edge in enumerate(edges)}
        rows: list[int | None] = [0]
        for parent, token in draft.edges():
            rows.append(row_of.get((rows[parent + 1], token)))
        return rows[1:]


class Drafter(Stateful, ABC):
    """The base class of drafters. Only `propose` must be defined.

    Keep all that belongs to a sequence in the state that `start` returns, never on `self`. What it
    learns across prompts goes on `self`, and through `state_dict` and `load_state_dict`.
    """

    taps: tuple[Tap, ...] = ()  # the target's hidden states that it is to receive
    needs_continuation = False  # it asks for the target's output, which is made off the clock
    reads_cache = False  # it asks for the target's keys and values
    top_choices = 0  # how many of the target's best tokens `context.choices` is to list
    expanded = False  # whether its own weights are expanded, in the sense of `Target.expanded`
    _parts_driven: Sequence["Drafter"] = ()  # `CompositeDrafter` sets this

    @property
    def name(self) -> str:
        """Labels results."""
        return type(self).__name__

    @property
    def cost_key(self) -> str:
        """Keys the cost table, once attached. Drafters of unlike speed need unlike keys."""
        return self.name

    @optional
    def attach(self, target: Target) -> None:
        """Called before any use with a target. Raises SpecdecError if the two do not fit."""

    def start(self, context: DraftContext) -> Any:
        """Fresh state for a sequence, which has just emitted its first token."""
        return context

    def commit(self, state: Any, tokens: Sequence[int], taps: dict[Tap, mx.array]) -> None:
        """Hears of the rows that the target kept, with their (rows, hidden) taps.

        Called just before `propose`, with every row since the last call: the prompt's at first,
        and those of any rounds in which the gate skipped the drafter.
        """

    @abstractmethod
    def propose(self, state: Any, width: int) -> Draft:
        """Up to `width` tokens to follow the anchor, or a static tree that deep. `width` is at
        least 1."""

    @optional
    def propose_batch(self, states: Sequence[Any], widths: Sequence[int]) -> list[Draft]:
        """Override this to share passes between sequences."""
        return [self.propose(state, width) for state, width in zip(states, widths, strict=True)]

    def in_vocabulary(self, state: Any, token: int) -> bool | None:
        """Whether its draft vocabulary has this token now, or None if it has none. For reports."""
        return None

    @optional
    def propose_trees(
        self, states: Sequence[Any], depths: Sequence[int], beams: Sequence[int]
    ) -> list[Draft]:
        """Override this to offer other choices too, each with its confidence, and to continue the
        best `beam` nodes of each depth. The engine keeps the likeliest nodes."""
        drafts = self.propose_batch(states, depths)
        return [
            draft if getattr(draft, "parents", None) is None else replace(draft, static=True)
            for draft in drafts
        ]

    @optional
    def on_verify(self, state: Any, verification: Verification) -> None:
        """Hears of every pass from `start` on, once the context has its tokens.

        That includes plain steps, and the prompt's last row. It is timed as drafting.
        """

    def learn(self, is_needed: Callable[[], bool] = lambda: False) -> None:
        """Work for when no sequence is running: between a run's prompts, or in an idle server.

        It is off the clock. Ask `is_needed` often, and return as soon as it says yes.
        """


class Prices(Protocol):
    """Milliseconds, for the target and the drafter in use."""

    whole_rounds: bool  # the table prices a round by its rows alone, drafting included

    def verify(self, rows: int, context: int) -> float: ...

    def draft(self, width: int, context: int, sequences: int = 1) -> float:
        """For that many sequences, drafted together."""

    def catch_up(self, rows: int) -> float:
        """The drafter's time to read a prompt, or the rows of rounds that skipped it."""


class Text(Protocol):
    """What a gate may read of a sequence."""

    def read_tokens(self) -> Sequence[int]: ...

    def read_entropy(self) -> float: ...


@dataclass(frozen=True)
class Candidate:
    """A sequence that could draft this round."""

    state: Any  # what `Gate.start` returned
    context: int  # tokens in the target's cache
    limit: int  # the widest draft allowed: the gate's cap, or less near the end
    _text: Text = field(repr=False, compare=False)
    behind: int = 0  # rows that the drafter must read before it can draft
    room: int = MAX_WIDTH  # tokens that may still follow the next

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt and the output so far. Reading it waits for any step in flight."""
        return self._text.read_tokens()

    @property
    def entropy(self) -> float:
        """In nats, of the raw logits that gave the last token. Reading it waits as well."""
        return self._text.read_entropy()


@dataclass(frozen=True)
class Situation:
    """What a gate knows when it plans a round. `candidates` are the sequences that could draft."""

    candidates: Sequence[Candidate]
    prompt_rows: int  # the rows of other sequences' prompts, which share this round's pass
    prices: Prices | None  # set if the gate `needs_prices`
    drafter: str  # its name


class Gate(Stateful, ABC):
    """The base class of gates, which choose how much to draft. Only `plan` must be defined.

    Keep all that belongs to a sequence in the state that `start` returns, never on `self`. Set
    `needs_prices` to be given the cost table's prices. A gate never sees the clock, so runs are
    repeatable.
    """

    needs_prices = False
    needs_features: tuple[str, ...] = ()  # features that come only on request, such as "entropy"
    branching = Branching()

    def __init__(self, width: int = 8) -> None:
        """`width` is the most tokens that a round may draft."""
        check_integer("The gate's width", width, 0, MAX_WIDTH)
        self.width = width

    @property
    def name(self) -> str:
        return type(self).__name__

    def start(self) -> Any:
        """Fresh state for a sequence."""
        return None

    @abstractmethod
    def plan(self, situation: Situation) -> list[int]:
        """A width for each candidate. 0 is a plain step."""

    def tree(self, state: Any) -> tuple[int, int]:
        """After `plan`: the most nodes that a tree may have, or 0 for a chain, and how many of them
        the drafter should continue at each depth. The width is then the tree's depth."""
        return 0, 1

    @optional
    def goes_on(self, state: Any, features: Features) -> bool:
        """Whether a drafter that asks between its steps should take another."""
        return True

    def keep(self, state: Any, drafted: int, features: Features) -> int:
        """How many of the drafted tokens to verify. 0 makes the draft a probe with no rows.

        The feature "token" has the tokens. A tree's nodes come likeliest first, with the feature
        "parent": an earlier node, or -1.
        """
        return drafted

    def admits(self, state: Any, rows: int, depth: int) -> bool:
        """In place of `keep` for a static draft, which is never cut: whether to verify it.

        It adds `rows` to the pass, scratch rows included, and its candidates go `depth` deep.
        """
        return True

    def observe(self, state: Any, drafted: int, accepted: int) -> None:
        """Hears of every round's outcome, plain steps included: the depth that was verified, and
        the depth that was accepted."""

    def review(self, state: Any, tried: int, right: int) -> None:
        """Hears how the drafter's first choices fared, up to the first that was wrong. This also
        judges a token that was left out of the pass, against what the target then emitted."""

    def on_end(self, state: Any, prompt: int, length: int, is_whole: bool) -> None:
        """Hears that a sequence has ended, with the tokens of its prompt and of its answer.

        A whole answer ended by itself, and not at a limit, by an error or by a cancellation.
        """

    def notes(self, state: Any) -> Mapping[str, float]:
        """Values to record with the round that has just ended, as the columns gate.NAME."""
        return {}


class Constraint(ABC):
    """Says which tokens may come next. The engine advances it along drafts, and rolls it back."""

    @property
    def name(self) -> str:
        """Labels results."""
        return type(self).__name__

    def start(self, target: Target, end_tokens: Collection[int]) -> "Constraint":
        """A copy for one sequence, before its first token."""
        return copy.deepcopy(self)

    @abstractmethod
    def mask(self) -> np.ndarray:
        """(vocabulary,) booleans: the tokens that are allowed, end tokens included."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """Takes an allowed token, which is never an end token."""

    @abstractmethod
    def rollback(self, count: int) -> None:
        """Takes back the last `count` tokens."""
