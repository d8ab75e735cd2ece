"""An estimate of a cost table from the models' sizes and a device's rates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from specdec.costs.curves import Curves
from specdec.errors import check_integer, check_number

CACHE_LENGTHS = (128, 2048, 8192, 32768)
ROWS = (*range(1, 33), 48, 64, 96, 128, 256)
PROMPT_LENGTHS = (1, 32, 128, 2048)
EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")

Config = Mapping[str, Any]  # a checkpoint's config.json


@dataclass(frozen=True)
class Device:
    bandwidth_gb_s: float
    tflops: float

    def __post_init__(self) -> None:
        check_number("bandwidth_gb_s", self.bandwidth_gb_s, 1e-3, 1e6)
        check_number("tflops", self.tflops, 1e-6, 1e6)

    def ms(self, bytes_read: float, operations: float) -> float:
        return max(bytes_read / (self.bandwidth_gb_s * 1e6), operations / (self.tflops * 1e9))


@dataclass(frozen=True)
class Decoder:
    """A dense decoder with gated MLPs and a 16-bit cache."""

    layers: int
    layer_weights: int
    head_weights: int
    query_size: int  # all the heads' queries together
    key_size: int
    full_share: float  # this share of the layers reads the whole cache
    sliding_share: float  # those that read its last `window` tokens
    window: int
    bits: float
    overhead_ms: float  # what a pass takes whatever its size: launches, waits and sampling

    @classmethod
    def of(cls, config: Config, bits: float, overhead_ms: float) -> "Decoder":
        check_number("bits", bits, 1, 32)
        check_number("overhead_ms", overhead_ms, 0, 1e6)
        if any(config.get(key) for key in EXPERT_KEYS):
            raise ValueError("a roofline does not cover mixtures of experts")

        def size(key: str, default: int | None = None) -> int:
            value: Any = config.get(key) or default
            check_integer(key, value, 1, 2**30)
            return int(value)

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        dim = size("head_dim", hidden // heads)
        queries, keys = heads * dim, size("num_key_value_heads", heads) * dim
        kinds = Counter(config.get("layer_types") or ["full_attention"])
        return cls(
            layers=size("num_hidden_layers"),
            layer_weights=hidden * (2 * (queries + keys) + 3 * size("intermediate_size")),
            head_weights=hidden * size("vocab_size"),
            query_size=queries,
            key_size=keys,
            full_share=kinds["full_attention"] / kinds.total(),
            sliding_share=kinds["sliding_attention"] / kinds.total(),
            window=size("sliding_window", 2**30),
            bits=bits,
            overhead_ms=overhead_ms,
        )

    def pass_ms(self, device: Device, rows: int, context: int) -> float:
        """The projections and the attention run one after the other, each at its own bound."""
        weights = self.layers * self.layer_weights + self.head_weights
        seen = self.full_share * context + self.sliding_share * min(context, self.window)
        cached = self.layers * seen  # tokens, over all the layers
        projections = device.ms(weights * self.bits / 8, 2 * rows * weights)
        attention = device.ms(4 * cached * self.key_size, 4 * rows * cached * self.query_size)
        return self.overhead_ms + projections + attention


class DrafterPrices(NamedTuple):
    """The curves, in the form of a cost table's."""

    draft_ms: Curves
    draft_batch_factor: dict[int, float]
    catch_up_ms: dict[int, float]


def verify_curves(target: Decoder, device: Device) -> Curves:
    return {n: {rows: target.pass_ms(device, rows, n) for rows in ROWS} for n in CACHE_LENGTHS}


def drafter_prices(drafter: Decoder, device: Device, parallel: bool) -> DrafterPrices:
    """A `parallel` drafter takes one pass for a whole draft. Any other takes one for each token."""

    def draft_ms(width: int, context: int) -> float:
        if parallel:
            return drafter.pass_ms(device, 1 + width, context)
        return width * drafter.pass_ms(device, 1, context)

    short, body = CACHE_LENGTHS[0], replace(drafter, head_weights=0)
    return DrafterPrices(
        {n: {width: draft_ms(width, n) for width in ROWS} for n in CACHE_LENGTHS},
        {n: drafter.pass_ms(device, n, short) / drafter.pass_ms(device, 1, short) for n in ROWS},
        # Missed rows join the draft's first pass, and need no logits.
        {
            n: body.pass_ms(device, 1 + n, n // 2) - body.pass_ms(device, 1, n // 2)
            for n in PROMPT_LENGTHS
        },
    )


def shared_overhead_ms(target: Decoder, layers: int) -> float:
    """Launches go by the number of layers. The head and the sampler count as one more."""
    return target.overhead_ms * (layers + 1) / (target.layers + 1)
