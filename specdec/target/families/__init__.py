"""The families with a tuned path: our fused layers, built from the weights that mlx-lm loaded."""

from collections.abc import Callable

import mlx.nn as nn

from specdec.checkpoints.patch import Mlp
from specdec.target.families.builder import Builder, Experts
from specdec.target.families.gemma import GemmaStack
from specdec.target.families.llama import LlamaLike
from specdec.target.families.qwen3_5 import build_qwen3_5
from specdec.target.network import Network

Build = Callable[[nn.Module, Builder], Network]

# Keys are mlx-lm's modules. Biases, norms on heads, windows and RoPE are read off each layer.
FAMILIES: dict[str, Build] = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "smollm3", "granite"), LlamaLike()),
    "phi3": LlamaLike(qkv=("self_attn.qkv_proj",)),
    "granitemoe": LlamaLike(experts=Experts("block_sparse_moe", router="router.layer")),
    "mixtral": LlamaLike(experts=Experts("block_sparse_moe", router="gate")),
    "qwen3_moe": LlamaLike(experts=Experts("mlp", router="gate")),
    "qwen3_5": build_qwen3_5,
    **dict.fromkeys(("gemma3_text", "gemma4_text"), GemmaStack),
}


def text_model_of(model: nn.Module) -> nn.Module:
    return model.get("language_model", model)  # mlx-lm has dropped any vision tower


def find_family(model: nn.Module) -> Build | None:
    """None sends the model down the generic path."""
    model = text_model_of(model)
    name = type(model).__module__.removeprefix("mlx_lm.models.")
    has_other_activation = any(isinstance(part, Mlp) for part in model.modules())
    if has_other_activation or (name == "gemma4_text" and model.args.enable_moe_block):
        return None
    return FAMILIES.get(name)
