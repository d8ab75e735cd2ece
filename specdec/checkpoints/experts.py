"""Reads experts in the fused layout of transformers 5, which most of mlx-lm's models do not."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU

Tensors = dict[str, mx.array]

GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"


def unfuse_experts(model: nn.Module, tensors: Tensors) -> Tensors:
    """Splits each (experts, 2 * size, hidden) tensor, whose first half is the gate's."""
    if not any(name.endswith(GATE_UP) for name in tensors):
        return tensors
    modules = dict(model.named_modules())
    for path in (path for path, module in modules.items() if isinstance(module, SwitchGLU)):
        block = path.rpartition(".")[0]
        # transformers calls the block `mlp`, where the published Mixtral has another name.
        mlp = f"{block.rpartition('.')[0]}.mlp"
        if mlp not in modules:
            tensors = {name.replace(f"{mlp}.", f"{block}."): x for name, x in tensors.items()}
        if {f"{block}.{GATE_UP}", f"{block}.{DOWN}"} <= tensors.keys():
            gate, up = mx.split(tensors.pop(f"{block}.{GATE_UP}"), 2, axis=1)
            parts = {"gate": gate, "up": up, "down": tensors.pop(f"{block}.{DOWN}")}
            tensors |= {f"{path}.{part}_proj.weight": x for part, x in parts.items()}
        if f"{block}.router.layer" in modules and f"{block}.router.weight" in tensors:  # Granite
            tensors[f"{block}.router.layer.weight"] = tensors.pop(f"{block}.router.weight")
    return tensors
