"""What `Target` needs from a model's layers."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Protocol

import mlx.core as mx

from specdec.kernels import Kernels, LayerCache, Projection, Span

# Long inputs go through in chunks of this many rows, which bounds a pass's memory.
PREFILL_CHUNK = 256
GPU_PREFILL_CHUNK = 2048  # as in mlx-lm: a GPU needs more rows to keep it busy

# A hidden state to return: the output of layer i, -1 for the first layer's input, or "final" for
# what the head reads, which is after the final norm.
Tap = int | Literal["final"]
Result = tuple[mx.array, dict[Tap, mx.array]]  # logits and taps


class Packed(NamedTuple):
    """The rows of a pass, with each sequence's together."""

    tokens: mx.array
    spans: list[Span]
    caches: list[list[LayerCache]]  # each sequence has one for each layer
    scored: list[int]  # each span's last so many rows need logits
    taps: Sequence[Tap]


class Share(NamedTuple):
    """One sequence's share of a pass."""

    tokens: mx.array
    span: Span
    caches: list[Any]
    scored: int = 0
    taps: Sequence[Tap] = ()

    def alone(self) -> Packed:
        return Packed(self.tokens, [self.span], [self.caches], [self.scored], self.taps)


class Network(Protocol):
    kernels: Kernels
    vocab_size: int
    hidden_size: int
    depth: int
    nbytes: int  # one pass reads this much of the weights
    tuned: bool  # built from our fused layers, not run through mlx-lm's
    exact: bool  # on exact kernels, a row's result does not depend on the others of its pass
    path: str  # what runs it, if it is not tuned
    packs: bool  # sequences share a pass, and do not each pay for their own
    takes_trees: bool
    has_experts: bool  # then a pass's cost depends on its tokens, not only on how many they are
    # Whether `tokens` may be (rows, hidden) embeddings. Any further blocks of `hidden` columns are
    # added to the first layers' outputs, as Qwen3-VL's images need.
    takes_embeddings: bool

    @property
    def embedding(self) -> Projection: ...

    @property
    def head(self) -> Projection:
        """The head, without the final norm before it, or any scaling or cap after it."""

    def new_caches(self) -> list[LayerCache]: ...

    def with_layers(self, kept: Sequence[int]) -> "Network":
        """A network of only these layers, in rising order, on the same weights."""

    def __call__(self, batch: Packed) -> Result:
        """Returns the logits of the scored rows, and the taps of all rows."""


class Wrapper:
    """A network around another. Attributes that a subclass does not define come from `inner`."""

    def __init__(self, inner: Network) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["inner"], name)


def feed(network: Network, tokens: mx.array, layers: list[LayerCache]) -> None:
    """Runs a sequence into its empty caches, and keeps every row."""
    for first in range(0, len(tokens), PREFILL_CHUNK):
        chunk = tokens[first : first + PREFILL_CHUNK]
        network(Share(chunk, Span.chain(first, len(chunk)), layers).alone())
        for layer in layers:
            layer.keep(first, list(range(len(chunk))))
        mx.async_eval([layer.state for layer in layers])


def depths(span: Span) -> list[int]:
    """Each pending row's depth in its tree. A child of the last committed token has 0."""
    found: list[int] = []
    for parent in span.parents:
        found.append(0 if parent < 0 else found[parent] + 1)
    return found


def slices(sizes: Iterable[int]) -> list[slice]:
    """Cuts a range into consecutive parts of these sizes."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def shares(batch: Packed) -> list[Share]:
    rows = slices(span.rows for span in batch.spans)
    parts = zip(rows, batch.spans, batch.caches, batch.scored, strict=True)
    return [Share(batch.tokens[at], span, caches, n, batch.taps) for at, span, caches, n in parts]


def by_sequence(run: Callable[[Share], Result], batch: Packed) -> Result:
    """Calls `run` on each sequence's rows in turn, and joins the results."""
    return joined([run(share) for share in shares(batch)])


def joined(results: Sequence[Result]) -> Result:
    logits, states = zip(*results, strict=True)
    taps = {tap: mx.concatenate([found[tap] for found in states]) for tap in states[0]}
    return mx.concatenate(list(logits)), taps
