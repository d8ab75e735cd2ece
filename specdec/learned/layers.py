"""The two halves of a drafter's decoder layer, under their usual tensor names."""

from dataclasses import dataclass, replace
from typing import Self

import mlx.core as mx

from specdec.kernels import AttentionSpec, LayerCache, Layout, Norm
from specdec.learned.settings import Settings
from specdec.learned.weights import Weights
from specdec.target.layer import GatedMlp, Mixer

# Training starts a layer's output matrices this small, so that it begins near the identity.
OUTPUT_START = 0.1


@dataclass(frozen=True)
class LayerSpec:
    """The sizes and options of a layer."""

    hidden: int
    eps: float
    attention: AttentionSpec
    bias: bool = False  # in attention's projections
    head_norms: bool = False  # on each query and key, as in Qwen3
    norm_offset: float = 0.0  # added to each stored gain

    @classmethod
    def read(
        cls,
        weights: Weights,
        config: Settings,
        head_norms: bool = False,
        rotated: float | None = 1.0,
    ) -> Self:
        """From the keys of a Llama config. `rotated` is as for `Settings.rope`."""
        config.choice("hidden_act", ["silu"], "silu")
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        dim = config.integer("head_dim", hidden // heads, high=4096)
        if heads % kv_heads or not dim:
            raise config.error(f"has {heads} heads, which do not fit its KV heads or hidden size")
        half_cache = weights.target.weights.partition("+")[0] != "f32"
        rope = config.rope(dim, rotated)
        attention = AttentionSpec(heads, kv_heads, dim, dim**-0.5, rope, half_cache=half_cache)
        eps = config.number("rms_norm_eps", 1e-6)
        return cls(hidden, eps, attention, config.flag("attention_bias"), head_norms)

    def with_window(self, window: int, bidirectional: bool = False) -> Self:
        attention = replace(self.attention, window=window, bidirectional=bidirectional)
        return replace(self, attention=attention)

    def norm(
        self, weights: Weights, name: str, size: int = 0, unit: mx.array | None = None
    ) -> Norm:
        """`Weights.norm`, by default of the hidden size."""
        return weights.norm(name, size or self.hidden, self.eps, offset=self.norm_offset, unit=unit)


class SelfAttention(Mixer):
    """`layer`.input_layernorm, unless `norm` is off, and then `layer`.self_attn.

    Args:
        norm_context: whether the rows given to `remember` go through that norm too.
        inputs: the size of a row, if it is not the hidden size.
    """

    def __init__(
        self,
        weights: Weights,
        layer: str,
        spec: LayerSpec,
        *,
        norm: bool = True,
        norm_context: bool = True,
        inputs: int = 0,
    ) -> None:
        kernels, attention, name = weights.kernels, spec.attention, f"{layer}.self_attn"
        before = spec.norm(weights, f"{layer}.input_layernorm") if norm else None
        if spec.head_norms:
            norms = [spec.norm(weights, f"{name}.{x}_norm", attention.head_dim) for x in "qk"]
            attention = replace(attention, query_norm=norms[0], key_norm=norms[1])
        heads = {
            "q": attention.heads * (2 if attention.gated else 1),
            "k": attention.kv_heads,
            "v": attention.kv_heads,
        }
        q, k, v = (
            weights.matrix(
                f"{name}.{x}_proj",
                count * attention.head_dim,
                inputs or spec.hidden,
                bias=spec.bias,
            )
            for x, count in heads.items()
        )
        sizes = spec.hidden, attention.heads * attention.head_dim
        out = weights.projection(f"{name}.o_proj", *sizes, bias=spec.bias, start=OUTPUT_START)
        super().__init__(kernels.projection([q, k, v], before), kernels.attention(attention), out)
        self.window = attention.window
        self._keys_and_values = kernels.projection([k, v], before if norm_context else None)
        self._write = kernels.attention(replace(attention, writes_only=True))

    def remember(self, x: mx.array, layout: Layout, caches: list[LayerCache]) -> None:
        """Caches the rows' keys and values, and computes nothing else."""
        self._write(self._keys_and_values(x), layout, caches)


class Mlp(GatedMlp):
    """`layer`.post_attention_layernorm, unless `norm` is off, then the SwiGLU `layer`.`name`."""

    def __init__(
        self,
        weights: Weights,
        layer: str,
        spec: LayerSpec,
        size: int,
        *,
        norm: bool = True,
        name: str = "mlp",
    ) -> None:
        before = spec.norm(weights, f"{layer}.post_attention_layernorm") if norm else None
        stem, hidden = f"{layer}.{name}", spec.hidden
        gate, up = (weights.matrix(f"{stem}.{x}_proj", size, hidden) for x in ("gate", "up"))
        super().__init__(
            weights.kernels.projection([gate, up], before, "silu"),
            weights.projection(f"{stem}.down_proj", hidden, size, start=OUTPUT_START),
        )
