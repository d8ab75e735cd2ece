"""A decoder in ncnn, with the blob names of its own language models.

`in0` is the embeddings, `in1` the mask, `in2` and `in3` the cosines and sines, and `out0` the
result. Layer i reads `cache_k{i}` and `cache_v{i}`, and gives them back with `out_` in front.
"""

from collections import Counter
from pathlib import Path
from typing import IO, Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from specdec.errors import SpecdecError
from specdec.store.files import replacing, write_text
from specdec.target.graphs import Asked, Inputs, Settings, import_extra
from specdec.target.graphs.writer import Writer
from specdec.weights.converter import read_matrix

DTYPE = mx.float32
HIDDEN = -1e30  # the mask's value for a slot that a row must not see
PARAM, WEIGHTS = "decoder.ncnn.param", "decoder.ncnn.bin"
MAGIC, FLOAT32_TAG = 7767517, bytes(4)
ADD, MULTIPLY, SWAP_HEADS_AND_ROWS = "0=0", "0=2", "0=2"


class NcnnWriter(Writer[str]):
    """A tensor is the name of a blob."""

    def __init__(self, weights: IO[bytes]) -> None:
        self._weights = weights
        self._layers: list[tuple[str, list[str], list[str], str]] = []

    def emit(self, kind: str, inputs: list[str], options: str = "", *outputs: str) -> str:
        """Adds a layer, and returns its first output's name."""
        names = [name or str(len(self._layers)) for name in outputs or [""]]
        self._layers.append((kind, inputs, names, options))
        return names[0]

    def add(self, x: str, y: str) -> str:
        return self.emit("BinaryOp", [x, y], ADD)

    def multiply(self, x: str, y: str) -> str:
        return self.emit("BinaryOp", [x, y], MULTIPLY)

    def silu(self, x: str) -> str:
        return self.emit("Swish", [x])

    def linear(self, x: str, module: nn.Module) -> str:
        matrix = read_matrix(module)
        for array in [matrix.dense(), *([] if matrix.bias is None else [matrix.bias])]:
            self._weights.write(FLOAT32_TAG + _floats(array))
        sizes = f"8={len(matrix.weight)} 9={matrix.inputs} 10={-1 if matrix.bias is None else 4}"
        return self.emit("Gemm", [x], f"2=0 3=1 4=0 5=1 6=1 7=0 {sizes}")

    def norm(self, x: str, module: nn.Module, output: str = "") -> str:
        self._weights.write(_floats(module.weight))
        return self.emit("RMSNorm", [x], f"0={module.weight.size} 1={module.eps:e} 2=1", output)

    def split_heads(self, x: str, count: int, dim: int) -> str:
        return self.emit("Reshape", [x], f"0={dim} 1={count} 2=-1")

    def join_heads(self, x: str, width: int) -> str:
        return self.emit("Reshape", [x], f"0={width} 1=-1")

    def swap_heads_and_rows(self, x: str) -> str:
        return self.emit("Permute", [x], SWAP_HEADS_AND_ROWS)

    def rotate(self, x: str) -> str:
        return self.emit("RotaryEmbed", [x, "in2", "in3"], "0=0")

    def attend(self, queries: str, keys: str, values: str, scale: float, layer: int) -> str:
        caches = [f"cache_k{layer}", f"cache_v{layer}"]
        self.emit("Input", [], "", *caches)
        inputs, outputs = [queries, keys, values, "in1", *caches], [f"out_{k}" for k in caches]
        return self.emit("SDPA", inputs, f"5=1 6={scale:.9e} 7=1", "", *outputs)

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


def settle(asked: Asked, model: nn.Module, context_length: int) -> Settings:
    """The graph takes any row count, and its cache grows."""
    return {"context": min(asked.context, context_length)} if asked.context else {}


def write(model: nn.Module, folder: Path, settings: Settings) -> str:
    body = model.model
    # Each layer is let go once it is written, so that the model never sits whole in memory.
    layers = (body.layers.pop(0) for _ in range(len(body.layers)))
    with replacing(folder / WEIGHTS) as scratch, scratch.open("wb") as weights:
        graph = NcnnWriter(weights)
        x, *_ = (graph.emit("Input", [], "", f"in{i}") for i in range(4))
        graph.norm(graph.layers(x, layers), body.norm, "out0")
    write_text(folder / PARAM, graph.param())
    return "in float32"


class NcnnGraph:
    """Trims a cache by setting its length `h`. Its layout is private, so ncnn is pinned."""

    name, is_timed = "ncnn graph", True
    capacity: int | None = None

    def __init__(self, folder: Path, settings: Settings, threads: int) -> None:
        self._ncnn = import_extra("ncnn", "ncnn")
        self._net = net = self._ncnn.Net()
        net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
        for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{option}", False)
        for read, name in ((net.load_param, PARAM), (net.load_model, WEIGHTS)):
            if read(str(folder / name)):
                raise SpecdecError(f"{folder / name} is damaged. Export it again.")
        self._caches = [name for name in net.output_names() if name.startswith("out_cache_")]

    def reference(self) -> None:
        """ncnn has no evaluator."""

    def run(self, state: Any, inputs: Inputs) -> tuple[Any, np.ndarray]:
        x, (kept, *_), sees, cos, sin = inputs
        mask = np.where(sees, np.float32(0), np.float32(HIDDEN))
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
