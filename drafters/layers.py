"""The decoder layer that the learned drafters share, in parts, under its usual tensor names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from specdec import Cache, DraftContext
from specdec.learned import AttentionSpec, LayerParts, Norm, Settings, Weights

CATCH_UP_CHUNK = 256  # rows, which bounds a pass's memory
QUIET = 0.1  # the starting size of a layer's output matrices, so that it begins near the identity
UNSURE = 0.25  # the starting gain before the head, so that the first guesses are not bold

# (rows, their layout, a cache for each sequence) -> rows
LayerFunction = Callable[[mx.array, Any, list[Any]], mx.array]


@dataclass(frozen=True)
class Shape:
    hidden: int
    eps: float
    attention: AttentionSpec
    bias: bool  # in attention
    head_norms: bool
    norm_offset: float = 0.0

    @classmethod
    def read(
        cls, weights: Weights, config: Settings, head_norms: bool, rotated: float | None = 1.0
    ) -> "Shape":
        config.choice("hidden_act", ["silu"], "silu")
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        dim = config.integer("head_dim", hidden // heads, high=4096)
        if heads % kv_heads or not dim:
            raise config.error(f"has {heads} heads, which do not fit its KV heads or hidden size")
        exact = weights.target.weights.partition("+")[0] == "f32"
        rope = config.rope(dim, rotated)
        spec = AttentionSpec(heads, kv_heads, dim, dim**-0.5, rope, half_cache=not exact)
        eps = config.number("rms_norm_eps", 1e-6)
        return cls(hidden, eps, spec, config.flag("attention_bias"), head_norms)

    def seeing(self, window: int, bidirectional: bool = False) -> "Shape":
        spec = replace(self.attention, window=window, bidirectional=bidirectional)
        return replace(self, attention=spec)

    def norm(
        self, weights: Weights, name: str, size: int = 0, unit: mx.array | None = None
    ) -> Norm:
        return weights.norm(name, size or self.hidden, self.eps, offset=self.norm_offset, unit=unit)


class SelfAttention:
    """`norm` comes before it, and `context_norm` before `remember`."""

    def __init__(
        self,
        weights: Weights,
        layer: str,
        shape: Shape,
        norm: Norm | None = None,
        context_norm: Norm | None = None,
        inputs: int = 0,
    ) -> None:
        kernels, spec, name = weights.kernels, shape.attention, f"{layer}.self_attn"
        if shape.head_norms:
            norms = [shape.norm(weights, f"{name}.{x}_norm", spec.head_dim) for x in "qk"]
            spec = replace(spec, query_norm=norms[0], key_norm=norms[1])
        heads = {"q": spec.heads * (1 + spec.gated), "k": spec.kv_heads, "v": spec.kv_heads}
        q, k, v = (
            weights.matrix(
                f"{name}.{x}_proj", count * spec.head_dim, inputs or shape.hidden, bias=shape.bias
            )
            for x, count in heads.items()
        )
        self.qkv, self.attend = kernels.projection([q, k, v], norm), kernels.attention(spec)
        self.out = weights.projection(
            f"{name}.o_proj", shape.hidden, spec.heads * spec.head_dim, bias=shape.bias, start=QUIET
        )
        self.window = spec.window
        self._keys_and_values = kernels.projection([k, v], context_norm)
        self._write = kernels.attention(replace(spec, writes_only=True))

    def __call__(
        self, x: mx.array, layout: Any, caches: list[Any], residual: mx.array | None = None
    ) -> mx.array:
        return self.out(self.attend(self.qkv(x), layout, caches), residual)

    def remember(self, x: mx.array, layout: Any, caches: list[Any]) -> None:
        """Only caches the rows, for a small part of the cost."""
        self._write(self._keys_and_values(x), layout, caches)


class Mlp:
    def __init__(
        self, weights: Weights, name: str, hidden: int, size: int, norm: Norm | None
    ) -> None:
        gate, up = (weights.matrix(f"{name}.{x}_proj", size, hidden) for x in ("gate", "up"))
        self.gate_up = weights.kernels.projection([gate, up], norm, "silu")
        self.down = weights.projection(f"{name}.down_proj", hidden, size, start=QUIET)

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        return self.down(self.gate_up(x), residual)


class Layer:
    """Pre-norm attention and MLP, fused. Without `norms_context`, remembered rows skip its norm."""

    def __init__(
        self, weights: Weights, name: str, shape: Shape, mlp_size: int, norms_context: bool = True
    ) -> None:
        norm = shape.norm(weights, f"{name}.input_layernorm")
        self.attention = a = SelfAttention(
            weights, name, shape, norm, norm if norms_context else None
        )
        norm = shape.norm(weights, f"{name}.post_attention_layernorm")
        mlp = Mlp(weights, f"{name}.mlp", shape.hidden, mlp_size, norm)
        self.run: LayerFunction = weights.kernels.fuse(
            LayerParts(a.qkv, a.attend, a.out, mlp.gate_up, mlp.down)
        )


def read_windows(config: Settings) -> list[int]:
    """For each layer, the tokens that a row sees; 0 is all."""
    depth = config.integer("num_hidden_layers", high=256)
    kinds = config.items("layer_types", str, ["full_attention"] * depth)
    if len(kinds) != depth or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise config.error(f"needs {depth} layer_types, each full_attention or sliding_attention")
    return [config.integer("sliding_window") if k == "sliding_attention" else 0 for k in kinds]


@dataclass
class State:
    context: DraftContext
    cache: Cache
    unseen: list[Mapping[Any, mx.array]] = field(default_factory=list)  # taps


def new_cache(model: Any) -> Cache:
    return Cache([layer.attention.attend.new_cache() for layer in model.layers])


def skip_unseen(model: Any, cache: Cache, rows: int) -> int:
    """Of a prompt's `rows`, passes over those that lie behind every window, and says how many.

    Only for models in which what a row caches does not depend on other rows.
    """
    windows = [layer.attention.window for layer in model.layers]
    if cache.length or not all(windows) or rows <= max(windows):
        return 0
    cache.fill(rows - max(windows))
    return cache.length


def add_rows(
    model: Any,
    caches: Sequence[Cache],
    counts: Sequence[int],
    parents: Sequence[Sequence[int] | None] = (),
) -> tuple[Any, list[Any]]:
    """Opens a pass of so many pending rows for each cache: its layout, and the caches by layer."""
    spans = list(map(Cache.span, caches, counts, parents or [None] * len(caches)))
    for cache, span in zip(caches, spans, strict=True):
        cache.extend(span)
    by_layer = zip(*(cache.layers for cache in caches), strict=True)
    return model.kernels.layout(spans), [list(layer) for layer in by_layer]


def join(arrays: Sequence[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(list(arrays))
