"""The families with a tuned path: our fused layers, built from the weights that mlx-lm loaded."""

from collections.abc import Callable

import mlx.nn as nn

from specdec.target.amend import Mlp
from specdec.target.families.builder import Builder
from specdec.target.families.gemma4 import GemmaStack
from specdec.target.families.llama import build_llama
from specdec.target.families.qwen3_5 import build_qwen3_5
from specdec.target.network import Network
from specdec.target.rotary import LongRotary

__all__ = ["Builder", "find_family"]

Build = Callable[[nn.Module, Builder], Network]


def find_family(text_model: nn.Module) -> Build | None:
    """None sends the model down the generic path, as it does any mixture of experts."""
    if any(isinstance(part, Mlp | LongRotary) for part in text_model.modules()):
        return None  # the fused layers have one activation, and one set of frequencies
    module = type(text_model).__module__.removeprefix("mlx_lm.models.")
    args = getattr(text_model, "args", None)
    if module in ("llama", "qwen2", "qwen3"):
        return build_llama
    if module == "qwen3_5" and not getattr(args, "num_experts", 0):
        return build_qwen3_5
    if module == "gemma4_text" and not getattr(args, "enable_moe_block", False):
        return GemmaStack
    return None
