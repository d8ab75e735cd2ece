"""A decoder in ncnn, with the blob names of its own language models.

`in0` is the embeddings, `in1` the mask, `in2` and `in3` the cosines and sines, and `out0` the
result. Layer i reads `cache_k{i}` and `cache_v{i}`, and gives them back with `out_` in front.
"""

import importlib
from collections import Counter
from pathlib import Path
from typing import IO, Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from specdec.checkpoints.rotary import read_rope
from specdec.errors import SpecdecError, first_line
from specdec.store.files import replacing, write_text
from specdec.weights.converter import read_matrix

PARAM, WEIGHTS = "decoder.ncnn.param", "decoder.ncnn.bin"
MAGIC, FLOAT32_TAG = 7767517, bytes(4)
ADD, MULTIPLY, SWAP_HEADS_AND_ROWS = "0=0", "0=2", "0=2"


class Writer:
    """Each method adds a layer, and returns its first output's name."""

    def __init__(self, weights: IO[bytes]) -> None:
        self._weights = weights
        self._layers: list[tuple[str, list[str], list[str], str]] = []

    def add(self, kind: str, inputs: list[str], options: str = "", *outputs: str) -> str:
        names = [name or str(len(self._layers)) for name in outputs or [""]]
        self._layers.append((kind, inputs, names, options))
        return names[0]

    def linear(self, x: str, module: nn.Module) -> str:
        matrix = read_matrix(module)
        for array in [matrix.dense(), *([] if matrix.bias is None else [matrix.bias])]:
            self._weights.write(FLOAT32_TAG + _floats(array))
        sizes = f"8={len(matrix.weight)} 9={matrix.inputs} 10={-1 if matrix.bias is None else 4}"
        return self.add("Gemm", [x], f"2=0 3=1 4=0 5=1 6=1 7=0 {sizes}")

    def norm(self, x: str, module: nn.Module, output: str = "") -> str:
        self._weights.write(_floats(module.weight))
        return self.add("RMSNorm", [x], f"0={module.weight.size} 1={module.eps:e} 2=1", output)

    def attention(self, x: str, module: nn.Module, layer: int) -> str:
        dim = len(module.q_proj.weight) // module.n_heads
        rotates = bool(read_rope(module.rope).frequencies)
        heads = []
        for name in "qkv":
            count = module.n_heads if name == "q" else module.n_kv_heads
            y = self.linear(x, module[f"{name}_proj"])
            y = self.add("Reshape", [y], f"0={dim} 1={count} 2=-1")
            if f"{name}_norm" in module:
                y = self.norm(y, module[f"{name}_norm"])
            y = self.add("Permute", [y], SWAP_HEADS_AND_ROWS)
            if rotates and name != "v":
                y = self.add("RotaryEmbed", [y, "in2", "in3"], "0=0")
            heads.append(y)
        caches = [f"cache_k{layer}", f"cache_v{layer}"]
        self.add("Input", [], "", *caches)
        outputs = "", *(f"out_{name}" for name in caches)
        y = self.add("SDPA", [*heads, "in1", *caches], f"5=1 6={module.scale:.9e} 7=1", *outputs)
        y = self.add("Permute", [y], SWAP_HEADS_AND_ROWS)
        y = self.add("Reshape", [y], f"0={dim * module.n_heads} 1=-1")
        return self.linear(y, module.o_proj)

    def mlp(self, x: str, module: nn.Module) -> str:
        gates = self.add("Swish", [self.linear(x, module.gate_proj)])
        values = self.linear(x, module.up_proj)
        return self.linear(self.add("BinaryOp", [gates, values], MULTIPLY), module.down_proj)

    def param(self) -> str:
        """A blob may have only one reader, so one with more goes through a Split."""
        readers = Counter(name for _, inputs, _, _ in self._layers for name in inputs)
        copies = {k: [f"{k}_{i}" for i in range(n)] for k, n in readers.items() if n > 1}
        layers = []
        for kind, inputs, outputs, options in self._layers:
            read = [copies[k].pop() if k in copies else k for k in inputs]
            layers.append((kind, read, outputs, options))
            layers += [("Split", [k], list(copies[k]), "") for k in outputs if k in copies]
        lines = [
            f"{kind} {kind.lower()}_{i} {len(ins)} {len(outs)} {' '.join(ins + outs)} {options}"
            for i, (kind, ins, outs, options) in enumerate(layers)
        ]
        blobs = sum(len(outputs) for _, _, outputs, _ in layers)
        return "\n".join([str(MAGIC), f"{len(layers)} {blobs}", *map(str.rstrip, lines), ""])


def write(body: nn.Module, folder: Path) -> None:
    with replacing(folder / WEIGHTS) as scratch, scratch.open("wb") as weights:
        graph = Writer(weights)
        x, *_ = (graph.add("Input", [], "", f"in{i}") for i in range(4))
        for i in range(len(body.layers)):
            layer = body.layers.pop(0)  # so that the model never sits whole in memory
            y = graph.attention(graph.norm(x, layer.input_layernorm), layer.self_attn, i)
            x = graph.add("BinaryOp", [x, y], ADD)
            y = graph.mlp(graph.norm(x, layer.post_attention_layernorm), layer.mlp)
            x = graph.add("BinaryOp", [x, y], ADD)
        graph.norm(x, body.norm, "out0")
    write_text(folder / PARAM, graph.param())


class NcnnGraph:
    """Trims a cache by setting its length `h`. Its layout is private, so ncnn is pinned."""

    def __init__(self, folder: Path, threads: int) -> None:
        try:
            self._ncnn = importlib.import_module("ncnn")
        except ImportError as error:
            raise SpecdecError(
                f'This needs ncnn ({first_line(error)}). In the checkout: pip install ".[ncnn]"'
            ) from error
        self._net = net = self._ncnn.Net()
        net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
        for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{option}", False)
        for read, name in ((net.load_param, PARAM), (net.load_model, WEIGHTS)):
            if read(str(folder / name)):
                raise SpecdecError(f"{folder / name} is damaged. Export it again.")
        self._caches = [name for name in net.output_names() if name.startswith("out_cache_")]

    def run(
        self, state: Any, x: np.ndarray, mask: np.ndarray, cos: np.ndarray, sin: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        kept = mask.shape[1] - len(x)
        with self._net.create_extractor() as extractor:
            for i, array in enumerate((x, mask, cos, sin)):
                extractor.input(f"in{i}", self._ncnn.Mat(array).clone())
            if kept:
                for name, cache in state.items():
                    cache.h = kept
                    extractor.input(name.removeprefix("out_"), cache)
            found = {name: extractor.extract(name, 1) for name in self._caches}
            status, y = extractor.extract("out0")
        if status or any(failed for failed, _ in found.values()):
            raise SpecdecError("ncnn could not run the graph. Export it again.")
        return {name: cache for name, (_, cache) in found.items()}, np.array(y).reshape(x.shape)


load = NcnnGraph


def _floats(x: mx.array) -> bytes:
    return np.asarray(x.astype(mx.float32)).tobytes()
