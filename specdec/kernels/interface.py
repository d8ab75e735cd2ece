"""What a set of kernels provides. Activations are always (rows, features)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import mlx.core as mx
import numpy as np

Activation = Literal["silu", "gelu", "sigmoid"]
NVFP4_RANGE = 448 * 6  # the largest scale times the largest code, which a global scale stands for


@dataclass(frozen=True)
class Matrix:
    """(outputs, inputs) weights as MLX stores them: floats, or codes with scales and biases.

    A format that MLX does not know has a subclass, in specdec/weights/formats.
    """

    weight: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    bits: int = 0
    group_size: int = 0
    mode: str = "affine"
    bias: mx.array | None = None  # added to the outputs
    byte_activations: bool = False  # 8-bit weights may meet 8-bit activations, not 16-bit ones
    table: mx.array | None = None  # for formats that look their codes up
    path: str = ""  # the module's path in its model, which keys calibration's statistics
    global_scale: mx.array | None = None  # (experts,), in nvfp4

    circle: ClassVar[int] = 64  # in a trellis, the codes of so many weights form a circle
    unit: ClassVar[float] = 1.0  # multiplies the scales

    @property
    def arrays(self) -> list[mx.array]:
        arrays = self.weight, self.scales, self.biases, self.table, self.global_scale, self.bias
        return [array for array in arrays if array is not None]

    @property
    def inputs(self) -> int:
        columns = self.weight.shape[-1]
        return columns if self.scales is None else columns * 32 // self.bits

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices that agree in this can be stacked into one."""
        floats = self.weight if self.scales is None else self.scales
        return self.bits, self.group_size, self.mode, self.byte_activations, floats.dtype

    def take(self, index: int | slice | mx.array) -> "Matrix":
        """Indexes the first axis: output channels, or the experts of a stack."""
        names = "weight", "scales", "biases", "bias", "global_scale"
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{name: x[index] for name, x in parts.items() if x is not None})

    def lookup(self, ids: mx.array) -> mx.array:
        """Returns those rows, as floats."""
        return self.take(ids).dense()

    def rotate(self, x: mx.array) -> mx.array:
        """Moves inputs into the basis of the stored weights. Only trellis codes are rotated."""
        return x

    def for_stock(self) -> "Matrix":
        """The same weights, in a format that stock MLX can multiply."""
        return self

    def dense(self) -> mx.array:
        if self.scales is None:
            return self.weight
        x = mx.dequantize(
            self.weight, self.scales, self.biases, self.group_size, self.bits, self.mode
        )
        if self.global_scale is None:
            return x
        return (x * (self.global_scale[..., None, None] / NVFP4_RANGE)).astype(x.dtype)


@dataclass(frozen=True)
class Norm:
    """An RMSNorm."""

    gain: mx.array
    eps: float


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each rotated pair
    scale: float = 1.0  # multiplies the rotated dimensions
    interleaved: bool = False  # pairs are neighbours, not the two halves
    axes: tuple[int, ...] = ()  # mRoPE: which of a row's three positions each pair follows


@dataclass(frozen=True)
class AttentionSpec:
    """The sizes and options of one attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0  # tokens that a row sees, itself included; 0 is all
    half_cache: bool = True  # the native cache holds float16; stock MLX uses the model's type
    query_norm: Norm | None = None  # on each head, before RoPE; all three norms share its eps
    key_norm: Norm | None = None
    norm_values: bool = False  # with no gain
    gated: bool = False  # each query head is followed by gates for its output
    shared: bool = False  # reads the cache that an earlier layer wrote, and takes only queries
    writes_only: bool = False  # takes only keys and values, and returns nothing of use
    bidirectional: bool = False  # a chain's rows also see the later rows of their pass
    cache_bits: int = 0  # 8 or 4 quantises the cache

    @property
    def eps(self) -> float:
        return self.query_norm.eps if self.query_norm else 0.0


@dataclass(frozen=True)
class DeltaSpec:
    """Gated DeltaNet, between its projections."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: mx.array  # (channels, taps, 1), over the queries, keys and values
    a_log: mx.array  # (value_heads,)
    dt_bias: mx.array
    norm: Norm  # on each head of the output


class SharedExpert(NamedTuple):
    """A gated MLP that takes every row. Its share is the sigmoid of `scorer`'s one output."""

    scorer: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class MixtureSpec:
    """A mixture of experts, each a gated MLP. A row goes to the few that the router scores best."""

    norm: Norm
    router: Matrix
    gate: Matrix  # (experts, outputs, inputs), as are the next two
    up: Matrix
    down: Matrix
    chosen: int
    renormalises: bool = True  # the softmax is over the chosen experts, not over all
    shared: SharedExpert | None = None


class Span(NamedTuple):
    """One sequence's rows in a pass."""

    committed: int  # tokens in the cache for good
    parents: list[int]  # every pending row has one; -1 is the last committed token
    rows: int  # the last `rows` pending rows are the ones in this pass
    # For each of those rows, its time, height and width, if RoPE is not to follow its ancestry.
    rope_positions: Sequence[Sequence[int]] = ()

    @classmethod
    def chain(cls, committed: int, rows: int) -> "Span":
        """A chain of `rows` rows that directly follows the committed tokens."""
        return cls(committed, list(range(-1, rows - 1)), rows)

    @property
    def is_chain(self) -> bool:
        return self.parents == list(range(-1, len(self.parents) - 1))


class Filters(NamedTuple):
    """Applied in this order. Tokens that tie at a filter's edge are all kept."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Penalties(NamedTuple):
    """Applied in this order. The last two are OpenAI's."""

    repetition: float  # scales the logit of each token of the text
    presence: float  # comes off the logit of each token of the output
    frequency: float  # likewise, for each time that the output has it
    prompt_length: int


class Projection(Protocol):
    @property
    def nbytes(self) -> int: ...

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array: ...

    def lookup(self, ids: mx.array) -> mx.array:
        """The weights' rows for int32 `ids`, as an embedding table."""


class Experts(Protocol):
    def __call__(self, x: mx.array, indices: mx.array, is_sorted: bool = False) -> mx.array:
        """`indices` has each row's int32 expert. If `is_sorted`, Metal reads each expert once."""


class Mixture(Protocol):
    @property
    def nbytes(self) -> int:
        """The size of the weights that one row reads: the router and the chosen experts."""

    def __call__(self, x: mx.array, residual: mx.array) -> mx.array: ...


class LayerCache(Protocol):
    """One layer's memory of one sequence. `specdec.target.Cache` drives it."""

    @property
    def state(self) -> Any:
        """Evaluating this runs every write so far."""

    @property
    def nbytes(self) -> int: ...

    def keep(self, committed: int, path: list[int]) -> None:
        """Of the pending rows, only those in `path` stay."""

    def fill(self, length: int) -> None:
        """Puts `length` tokens of zeros in an empty cache."""

    @property
    def is_trimmable(self) -> bool:
        """Whether it can fork at any length, and not only at its own."""

    def fork(self, length: int) -> Self:
        """An independent cache of the first `length` tokens. No rows may be pending."""


class KeyCache(LayerCache, Protocol):
    """The cache of an attention layer."""

    @property
    def kv_heads(self) -> int: ...

    def set_view(self, visible: np.ndarray | None) -> None:
        """(kv_heads, committed) booleans: what later passes see. None lifts the view."""

    def track_attention(self, chunk: int, tokens: int) -> None:
        """Starts to note where the last `tokens` committed rows attended."""

    def attention(self, length: int) -> mx.array:
        """(kv_heads, chunks of the `length` committed tokens): those rows' mean weights."""


class Layout(Protocol):
    """Each row's sequence, position and parent: from `Kernels.layout`, or `Places` in training.

    Like a layer's cache, it can be read only by the kernels that it was made for.
    """


class Attention(Protocol):
    """The part of a layer that mixes a sequence's rows, and so has a cache."""

    def new_cache(self) -> LayerCache: ...

    def __call__(self, x: mx.array, layout: Layout, caches: list[LayerCache]) -> mx.array:
        """`caches` has one for each span of `layout`."""


class LayerParts(NamedTuple):
    """A pre-norm decoder layer. Its norms are inside `qkv` and `gate_up`."""

    qkv: Projection
    attention: Attention
    out: Projection
    gate_up: Projection
    down: Projection

    def run(self, x: mx.array, layout: Layout, caches: list[LayerCache]) -> mx.array:
        x = self.out(self.attention(self.qkv(x), layout, caches), x)
        return self.down(self.gate_up(x), x)


class MixtureParts(NamedTuple):
    """As `LayerParts`, with experts in place of the MLP."""

    qkv: Projection
    attention: Attention
    out: Projection
    mixture: Mixture

    def run(self, x: mx.array, layout: Layout, caches: list[LayerCache]) -> mx.array:
        x = self.out(self.attention(self.qkv(x), layout, caches), x)
        return self.mixture(x, x)


LayerFunction = Callable[[mx.array, Layout, list[LayerCache]], mx.array]


def run_in_turn(
    layers: Sequence[LayerFunction], x: mx.array, layout: Layout, caches: Sequence[list[LayerCache]]
) -> mx.array:
    for layer, layer_caches in zip(layers, caches, strict=True):
        x = layer(x, layout, layer_caches)
    return x


class Kernels(Protocol):
    name: str
    threads: int
    cpu_threads: int | None  # the size of its own thread pool; None if MLX decides where it runs
    exact: bool  # a row's result is bit-identical whatever shares its pass
    native: bool  # our C++ primitives on a pool of CPU threads, not stock MLX
    takes_trees: bool
    dtype: mx.Dtype | None  # activations must have this type; None is the model's own

    def expands(self, mode: str, of_experts: bool) -> bool:
        """Whether it has no kernel for that format, and so expands the weights to a wider one."""

    def projection(
        self, parts: Sequence[Matrix], norm: Norm | None = None, gate: Activation | None = None
    ) -> Projection:
        """The parts' outputs side by side, or `gate(first) * second`; `norm` comes before."""

    def experts(self, stacked: Matrix) -> Experts:
        """Takes (experts, outputs, inputs) weights."""

    def mixture(self, spec: MixtureSpec) -> Mixture: ...

    def attention(self, spec: AttentionSpec) -> Attention:
        """RoPE, the cache write and attention, on (rows, [queries | keys | values])."""

    def delta_net(self, spec: DeltaSpec) -> Attention:
        """Convolution and recurrence, on (rows, [qkv | output gates | b | a])."""

    def fuse(self, parts: LayerParts | MixtureParts) -> LayerFunction:
        """Computes what `parts.run` does, in as few nodes of the graph as it can."""

    def run_layers(
        self,
        layers: Sequence[LayerFunction],
        x: mx.array,
        layout: Layout,
        caches: Sequence[list[LayerCache]],
    ) -> mx.array:
        """Computes what `run_in_turn` does, in as few nodes of the graph as it can."""

    def layout(self, spans: list[Span]) -> Layout:
        """The spans, prepared once for all the layers of a pass."""

    def norm(self, gain: mx.array, eps: float) -> Norm: ...

    def rms_norm(
        self, x: mx.array, norm: Norm, residual: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        """(residual + norm(x)) * scale"""

    def soft_cap(self, x: mx.array, cap: float) -> mx.array: ...

    def gate(self, activation: Activation, gates: mx.array, x: mx.array) -> mx.array: ...

    def convolve(self, x: mx.array, base: mx.array, delta: mx.array, slots: mx.array) -> mx.array:
        """A causal convolution within each block of rows. `slots` has each row's int32 index in its
        block. A row's kernel is `base` (taps, channels) plus its `delta` (rows, taps * groups)."""

    def softmax(self, logits: mx.array, scale: float = 1.0) -> mx.array:
        """softmax(logits * scale) along each row, in float32."""

    def log_softmax(self, logits: mx.array) -> mx.array:
        """Works along each row, in float32. A logit of -inf stays -inf."""

    def entropy(self, logits: mx.array) -> mx.array:
        """(rows,) float32: the entropy of each row's softmax, in nats."""

    def dot_rows(self, x: mx.array, table: mx.array) -> mx.array:
        """x @ table.T, for a table of floats that is too short-lived to become a projection."""

    def overflowed(self, logits: mx.array) -> mx.array:
        """(rows,) bool: whether a row holds NaN or +inf, or nothing but -inf."""

    def top_k(self, logits: mx.array, k: int) -> mx.array:
        """(rows, k): the columns of each row's largest values, in no set order."""

    def penalise(
        self,
        logits: mx.array,
        tokens: Sequence[int],
        draft: Sequence[int] | mx.array,
        penalties: Penalties,
    ) -> mx.array:
        """The last row follows `tokens + draft`, and each row before it one token less."""

    def probs(self, logits: mx.array, filters: Filters) -> mx.array:
        """The probabilities that `sample` draws from, at a temperature above 0."""

    def sample(self, logits: mx.array, keys: list[int], filters: Filters) -> mx.array:
        """A token for each row. The noise depends only on the row's 64-bit key and the token.

        A row that has `overflowed` still gives a valid id, so that a pass can be fed it unread.
        """

    def race(self, logits: mx.array, keys: list[int], filters: Filters, count: int) -> mx.array:
        """(rows, count): the token that `sample` gives, then the one that it would give without
        that, and so on. -1 fills a row that has no more possible tokens."""
