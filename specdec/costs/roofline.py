"""An estimate of a pass's time from a model's sizes and a device's peak rates."""

from collections.abc import Mapping
from typing import Any

from specdec.costs.curves import Curves
from specdec.errors import check_integer, check_number

CACHE_LENGTHS = (128, 2048, 8192, 32768)
ROWS = (*range(1, 33), 48, 64, 96, 128, 256)


def roofline(
    config: Mapping[str, Any], bandwidth_gb_s: float, tflops: float, bits: float = 16
) -> Curves:
    """Assumes a dense decoder with gated MLPs and a 16-bit cache. A pass takes the longer of
    reading its weights and cache once, and of its arithmetic."""
    check_number("bandwidth_gb_s", bandwidth_gb_s, 1e-3, 1e6)
    check_number("tflops", tflops, 1e-6, 1e6)
    check_number("bits", bits, 1, 32)
    config = config.get("text_config") or config
    if any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise ValueError("a roofline does not cover mixtures of experts")

    def size(key: str, default: int | None = None) -> int:
        value: Any = config.get(key) or default
        check_integer(key, value, 1, 2**30)
        return int(value)

    hidden, layers, heads = map(size, ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    dim, kv_heads = size("head_dim", hidden // heads), size("num_key_value_heads", heads)
    layer = hidden * (2 * dim * (heads + kv_heads) + 3 * size("intermediate_size"))
    weights = layers * layer + hidden * size("vocab_size")

    def ms(rows: int, length: int) -> float:
        read = weights * bits / 8 + 4 * layers * kv_heads * dim * length
        operations = rows * (2 * weights + 4 * layers * heads * dim * length)
        return max(read / (bandwidth_gb_s * 1e6), operations / (tflops * 1e9))

    return {length: {rows: ms(rows, length) for rows in ROWS} for length in CACHE_LENGTHS}
