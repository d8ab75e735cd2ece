"""A Llama decoder, in the steps that each runtime's writer spells in its own operators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import mlx.nn as nn

from specdec.checkpoints.rotary import read_rope

T = TypeVar("T")  # a tensor of the graph


class Writer(ABC, Generic[T]):
    """Each method adds operators to a graph, and returns their result."""

    def layers(self, x: T, layers: Iterable[nn.Module]) -> T:
        for i, layer in enumerate(layers):
            x = self.add(x, self.attention(self.norm(x, layer.input_layernorm), layer.self_attn, i))
            x = self.add(x, self.mlp(self.norm(x, layer.post_attention_layernorm), layer.mlp))
        return x

    def attention(self, x: T, module: nn.Module, layer: int) -> T:
        dim = len(module.q_proj.weight) // module.n_heads
        rotates = bool(read_rope(module.rope).frequencies)
        heads = []
        for name in "qkv":
            count = module.n_heads if name == "q" else module.n_kv_heads
            y = self.split_heads(self.linear(x, module[f"{name}_proj"]), count, dim)
            if f"{name}_norm" in module:
                y = self.norm(y, module[f"{name}_norm"])
            y = self.swap_heads_and_rows(y)
            heads.append(self.rotate(y) if rotates and name != "v" else y)
        queries, keys, values = heads
        y = self.swap_heads_and_rows(self.attend(queries, keys, values, module.scale, layer))
        return self.linear(self.join_heads(y, module.n_heads * dim), module.o_proj)

    def mlp(self, x: T, module: nn.Module) -> T:
        gates = self.silu(self.linear(x, module.gate_proj))
        return self.linear(self.multiply(gates, self.linear(x, module.up_proj)), module.down_proj)

    @abstractmethod
    def add(self, x: T, y: T) -> T: ...

    @abstractmethod
    def multiply(self, x: T, y: T) -> T: ...

    @abstractmethod
    def silu(self, x: T) -> T: ...

    @abstractmethod
    def linear(self, x: T, module: nn.Module) -> T: ...

    @abstractmethod
    def norm(self, x: T, module: nn.Module) -> T:
        """An RMS norm over the last axis."""

    @abstractmethod
    def split_heads(self, x: T, count: int, dim: int) -> T:
        """From (rows, count * dim) to (rows, count, dim)."""

    @abstractmethod
    def join_heads(self, x: T, width: int) -> T: ...

    @abstractmethod
    def swap_heads_and_rows(self, x: T) -> T: ...

    @abstractmethod
    def rotate(self, x: T) -> T:
        """RoPE on (heads, rows, dim), whose pairs are the two halves."""

    @abstractmethod
    def attend(self, queries: T, keys: T, values: T, scale: float, layer: int) -> T:
        """Writes to that layer's cache, and attends over it. Each is (heads, rows, dim)."""
