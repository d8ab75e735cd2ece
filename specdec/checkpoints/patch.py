"""Makes mlx-lm's model compute what its config says, or refuses the config.

Only the loaded instance changes. The tuned families are then built from it.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import cache as caches
from mlx_lm.models import deepseek_v2, llama, rope_utils
from mlx_lm.models.base import create_attention_mask

from specdec.checkpoints.architecture import Architecture
from specdec.checkpoints.rotary import ROPE_TYPES, LongRotary, Rotary, read_rope, scaled_rope

ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    **dict.fromkeys(("silu", "swish"), nn.silu),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), nn.gelu_approx),
    "gelu": nn.gelu,
    "relu": nn.relu,
    "relu2": nn.relu2,
}
# Where mlx-lm's fixed activation is not transformers' default.
BUILT_IN = {"gemma": "gelu", "gpt_bigcode": "gelu", "gpt_neox": "gelu_new", "starcoder2": "gelu"}
# The architectures whose activation is only in a plain MLP, and that MLP's matrices.
MLPS = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
        ("gate_proj", "up_proj", "down_proj"),
    ),
    **dict.fromkeys(("gpt2", "gpt_bigcode", "starcoder2"), ("c_fc", "c_proj")),
    "gpt_neox": ("dense_h_to_4h", "dense_4h_to_h"),
}
ROPE_MODULES = (
    nn.RoPE,
    rope_utils.DynamicNTKScalingRoPE,
    rope_utils.Llama3RoPE,
    rope_utils.ProportionalRoPE,
    rope_utils.SuScaledRoPE,
    rope_utils.YarnRoPE,
    deepseek_v2.DeepseekV2YarnRotaryEmbedding,
)


class Mlp(nn.Module):
    """The matrices of mlx-lm's MLP, under the same names, with another activation."""

    def __init__(self, matrices: dict[str, nn.Module], activation: str) -> None:
        super().__init__()
        dict.update(self, matrices)
        self.names, self.activation = " ".join(matrices), ACTIVATIONS[activation]

    def __call__(self, x: mx.array) -> mx.array:
        first, *gated, last = (self[name] for name in self.names.split())
        y = self.activation(first(x))
        return last(y * gated[0](x) if gated else y)


def patch_model(model: nn.Module, architecture: Architecture) -> None:
    is_read = _reader_of(model)
    _check_unread(architecture, is_read)
    _set_activation(model, architecture, is_read)
    _set_windows(model, architecture, is_read)
    for index, layer in enumerate(model.layers):
        settings = architecture.rope(architecture.layer_type(index))
        if settings and (architecture.kind or settings["rope_type"] == "longrope"):
            for owner, name in _ropes(layer):
                owner[name] = _right_rope(owner[name], settings, architecture)


def _reader_of(model: nn.Module) -> Callable[[str], bool]:
    """Returns a test of whether the model's source mentions a config field. mlx-lm silently
    ignores the fields that it does not."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    files = {inspect.getmodule(c) for c in classes if c.__module__.startswith("mlx_lm.models.")}
    return set().union(*map(_names_in, files)).__contains__


@cache
def _names_in(file: Any) -> set[str]:
    return set(re.findall(r'[."](\w+)', inspect.getsource(file)))


def _check_unread(architecture: Architecture, is_read: Callable[[str], bool]) -> None:
    written = architecture.written
    if written.get("is_causal") is False:
        raise architecture.refusal("is_causal", False)
    for overrides in (written.get("per_layer_config") or {}).values():
        if set(overrides) - {"head_dim", "num_key_value_heads", "num_attention_heads"}:
            raise architecture.refusal("per_layer_config", overrides)
    for field in architecture.unusual(is_read):
        for_images = (field, written[field]) == ("use_bidirectional_attention", "vision")
        is_off = not written[field] and not architecture.default(field)  # null, false or 0
        if not (for_images or is_off or field == architecture.activation_key):
            raise architecture.refusal(field)


def _set_activation(
    model: nn.Module, architecture: Architecture, is_read: Callable[[str], bool]
) -> None:
    key, kind = architecture.activation_key, architecture.kind or ""
    if key is None or is_read(key):
        return
    wanted, built_in = architecture.settings[key], BUILT_IN.get(kind, architecture.default(key))
    if ACTIVATIONS.get(wanted, wanted) == ACTIVATIONS.get(built_in, built_in):
        return
    if wanted not in ACTIVATIONS or kind not in MLPS:
        raise architecture.refusal(key)
    for layer in model.layers:
        layer.mlp = Mlp({name: layer.mlp[name] for name in MLPS[kind]}, wanted)


def _set_windows(
    model: nn.Module, architecture: Architecture, is_read: Callable[[str], bool]
) -> None:
    """Gives each layer the config's window. The one that mlx-lm gave it is read off its cache."""
    longest, layer_caches = architecture.context_length, caches.make_prompt_cache(model)
    for index, (layer, kv) in enumerate(zip(model.layers, layer_caches, strict=False)):
        layer_type = architecture.layer_type(index)
        if layer_type is None or type(kv) not in (caches.KVCache, caches.RotatingKVCache):
            continue
        slides = layer_type == "sliding_attention"
        window = architecture.settings.get("sliding_window") if slides else longest
        if type(window) is not int or window < 1:
            raise architecture.refusal("sliding_window")
        if min(window, longest) == min(getattr(kv, "max_size", longest), longest):
            continue
        # A model with windows of its own may treat those layers differently in other ways too.
        if is_read("sliding_window") and not isinstance(layer, llama.TransformerBlock):
            raise architecture.refusal(
                "layer_types" if "layer_types" in architecture.settings else "sliding_window"
            )
        attention = layer.get("self_attn")
        if type(kv) is not caches.KVCache or attention is None or not _takes_a_mask(attention):
            raise architecture.refusal("sliding_window")
        _mask_window(attention, window)


def _takes_a_mask(attention: nn.Module) -> bool:
    return list(inspect.signature(attention).parameters)[1:] == ["mask", "cache"]


def _mask_window(attention: nn.Module, window: int) -> None:
    def call(self: nn.Module, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        return self.under_mask(x, create_attention_mask(x, cache, window, return_array=True), cache)

    override(attention, __call__=call, under_mask=type(attention).__call__, window=window)


def override(module: nn.Module, **members: Any) -> None:
    """Gives one instance a subclass with these members, since Python finds __call__ on a class."""
    base = type(module)
    object.__setattr__(module, "__class__", type(base.__name__, (base,), members))


def _ropes(layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for owner in layer.modules():
        yield from [(owner, name) for name, child in owner.items() if type(child) in ROPE_MODULES]


def _right_rope(module: nn.Module, settings: dict[str, Any], architecture: Architecture) -> Any:
    """The RoPE module that `settings` describe: `module` itself if it matches, else a new one."""
    kind, model = settings["rope_type"], architecture.settings
    if kind not in ROPE_TYPES:
        raise architecture.refusal("rope_type", kind)
    built = read_rope(module)
    dims = 2 * len(built.frequencies)
    share = settings.get("partial_rotary_factor") or 1
    head_dim = model.get("head_dim") or model["hidden_size"] // model["num_attention_heads"]
    is_whole_head = dims in (head_dim, architecture.written.get("global_head_dim"))
    if share < 1 and is_whole_head and kind != "proportional" and "qk_rope_head_dim" not in model:
        if architecture.kind != "glm":  # in the others, engines disagree on what the field does
            raise architecture.refusal("partial_rotary_factor", share)
        dims = int(dims * share)

    interleaved = built.interleaved or type(module) is deepseek_v2.DeepseekV2YarnRotaryEmbedding
    sizes = dims, model.get("max_position_embeddings", architecture.context_length), interleaved
    short, long = (scaled_rope(settings, *sizes, is_long) for is_long in (False, True))
    switch = settings.get("original_max_position_embeddings", 0)
    if short != long and switch < architecture.context_length:
        return LongRotary(short, long, switch)
    same = dims == 2 * len(built.frequencies) and np.allclose(
        [*built.frequencies, built.scale], [*short.frequencies, short.scale], 1e-5, 0
    )
    return module if same else Rotary(short)
