"""Puts a vision tower on the native kernels, since stock MLX takes minutes an image on a CPU."""

import mlx.core as mx
import mlx.nn as nn

from specdec.kernels import AttentionSpec, Kernels, Rope, Span
from specdec.target.generic.modules import Linear
from specdec.weights.converter import read_matrix


class Attention(nn.Module):
    """SigLIP's: each patch sees all those of its own image, and there is no RoPE."""

    def __init__(self, kernels: Kernels, module: nn.Module) -> None:
        super().__init__()
        parts = [read_matrix(module[f"{name}_proj"]) for name in ("q", "k", "v", "out")]
        heads, dim = module.num_heads, parts[3].inputs // module.num_heads
        spec = AttentionSpec(
            heads, heads, dim, module.scale, Rope(()), half_cache=False, bidirectional=True
        )
        self._kernels, self._attend = kernels, kernels.attention(spec)
        self._qkv, self._out = kernels.projection(parts[:3]), kernels.projection(parts[3:])

    def __call__(self, x: mx.array, mask: None = None) -> mx.array:
        """x is (images, patches, hidden)."""
        layout = self._kernels.layout([Span.chain(0, x.shape[1])])
        found = []
        for image in x:  # in turn, so that only one cache is alive
            mixed = self._attend(self._qkv(image), layout, [self._attend.new_cache()])
            found.append(self._out(mixed))
            mx.eval(found[-1])
        return mx.stack(found)


class Gelu(nn.Module):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __call__(self, x: mx.array) -> mx.array:
        rows = x.reshape(-1, x.shape[-1])
        return self._kernels.gate("gelu", rows, mx.ones_like(rows)).reshape(x.shape)


def use_kernels(owner: nn.Module, kernels: Kernels) -> None:
    """Changes this instance, and no class."""
    for name, child in owner.items():
        if type(child) in (nn.Linear, nn.QuantizedLinear):
            owner[name] = Linear(kernels, read_matrix(child))
        elif type(child).__module__ == "mlx_vlm.models.attention" and "out_proj" in child:
            owner[name] = Attention(kernels, child)
        elif isinstance(child, nn.GELU) and child._approx in ("precise", "tanh"):
            owner[name] = Gelu(kernels)
        else:
            for module in child if isinstance(child, list) else [child]:
                if isinstance(module, nn.Module):
                    use_kernels(module, kernels)
