"""Brings a checkpoint's matrices into the formats that were asked for."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from specdec.errors import SpecdecError
from specdec.kernels import Kernels, Matrix, borrow_streams
from specdec.store.sources import short_hash
from specdec.weights.cache import cached, contents_key
from specdec.weights.files import PARTS
from specdec.weights.format import Format, Importance, row_slices
from specdec.weights.formats import find_format
from specdec.weights.formats.floats import Floats

MATRIX_MODULES = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)
STACK_MODULES = (SwitchLinear, QuantizedSwitchLinear)  # these hold experts
# These are small, and hurt by few bits.
ROUTERS = ("mlp.gate", "block_sparse_moe.gate", "router.layer", "shared_expert_gate")


class Converter:
    """`name` is a format, and then any exceptions: `trellis3+down_proj:trellis4+layers.0:q8`."""

    def __init__(
        self, name: str, threads: int = 1, caches: bool = True, encoders: int | None = None
    ) -> None:
        """`encoders` is the threads for a slow format, if they are not `threads`."""
        first, *rules = str(name).split("+")
        self.name, self.base = name, find_format(first)
        if bad := [rule for rule in rules if rule.count(":") != 1]:
            raise SpecdecError(f"Cannot read {bad[0]!r} in the weights. Write q4+down_proj:q8.")
        self._rules = [(part, find_format(to)) for part, to in (rule.split(":") for rule in rules)]
        self._threads, self._caches = encoders or threads, caches
        self._paths: dict[int, str] = {}  # by a module's id, since layers are popped off the model
        self._importance: Mapping[str, np.ndarray] = {}
        self._source = ""
        self._kinds: set[tuple[str, bool]] = set()  # given so far: (mode, whether of experts)
        self._spare_streams = threads - 1  # a CPU stream is one thread, so matrices use several

    @property
    def calibrates(self) -> bool:
        formats = [self.base, *(format for _, format in self._rules)]
        return any(format and format.calibrated for format in formats)

    @property
    def quantises(self) -> bool:
        return self.base is not None and not isinstance(self.base, Floats)

    @property
    def is_slow(self) -> bool:
        formats = [self.base, *(format for _, format in self._rules)]
        return self.calibrates or any(format and format.slow for format in formats)

    @property
    def uncalibrated(self) -> str:
        """`name` without calibration, to write the calibration text in. Calibrated q2 and q3 become
        q4, since uncalibrated they write nonsense."""
        return re.sub("q[23]-", "q4-", self.name).replace("-calibrated", "")

    def is_expanded_on(self, kernels: Kernels) -> bool:
        return any(kernels.expands(*kind) for kind in self._kinds)

    def is_calibrated(self, path: str) -> bool:
        format = self._choose(path, 0, True)
        return bool(format and format.calibrated)

    def beyond_calibration(self, model: nn.Module) -> str | None:
        """The path of a matrix, if any, that is too late to calibrate: it has its width already."""
        for path, leaf in model.named_modules():
            format = "scales" in leaf and self._choose(path, 0, True)
            if format and format.calibrated and format.keep(read_matrix(leaf)):
                return path
        return None

    def calibrate(self, importance: Mapping[str, np.ndarray], source: str) -> None:
        """`importance` is by path. `source` changes with it or the weights, and keys the cache."""
        self._importance, self._source = importance, source

    def meet(self, model: nn.Module) -> None:
        """Records each matrix's path, by which the exceptions and some formats choose."""
        modules = model.named_modules()
        self._paths = {id(m): path for path, m in modules if "weight" in m and m.weight.ndim > 1}
        self.check_exceptions(self._paths.values())

    def check_exceptions(self, paths: Collection[str]) -> None:
        for part, _ in self._rules:
            if not any(_matches(path, part) for path in paths):
                example = max(paths, key=lambda path: path.count("."))
                raise SpecdecError(
                    f"No matrix matches {part!r}. Give part of a name like {example}."
                )

    def matrices(self, module: nn.Module) -> dict[str, Matrix]:
        """Every matrix under `module`, by its path, converted and evaluated."""
        kinds = MATRIX_MODULES + STACK_MODULES
        found = [(p, m) for p, m in module.named_modules() if isinstance(m, kinds)]
        found.sort(key=lambda entry: -entry[1].weight.size)
        matrices = {}
        with borrow_streams(self._spare_streams) as spare:
            streams = itertools.cycle([mx.default_stream(mx.default_device()), *spare])
            for (path, leaf), stream in zip(found, streams, strict=False):
                with mx.stream(stream):
                    matrices[path] = self.matrix(leaf)
            mx.eval([matrix.arrays for matrix in matrices.values()])
        return matrices

    def vector(self, x: mx.array) -> mx.array:
        """Converts a norm's gain or a bias. These may be cast, but are never quantised."""
        return x.astype(self.base.dtype) if isinstance(self.base, Floats) else x

    def matrix(self, leaf: nn.Module, advice: bool | dict[str, int] = True) -> Matrix:
        """One module's matrix, or its stack of experts, perhaps not yet evaluated.

        `advice` is what mlx-lm's `quant_predicate` says of it: not to quantise it, or how finely.
        """
        return self.convert(read_matrix(leaf), advice, self._paths.get(id(leaf), ""))

    def convert(self, m: Matrix, advice: bool | dict[str, int] = True, path: str = "") -> Matrix:
        format = self._choose(path, m.inputs, advice)
        found = m if format is None else format.keep(m) or self._encode(format, m, path)
        self._kinds.add((found.mode, found.weight.ndim > 2))
        return replace(found, path=path, bias=None if m.bias is None else self.vector(m.bias))

    def _choose(self, path: str, inputs: int, advice: bool | dict[str, int]) -> Format | None:
        format = self.base
        if asked := [exception for part, exception in self._rules if _matches(path, part)]:
            format = asked[-1]
        elif format is not None and not isinstance(format, Floats):
            if not advice:
                return None
            is_delicate = isinstance(advice, dict) and advice.get("bits", 0) > 4
            if (is_delicate or path.endswith(ROUTERS)) and format.bits < 8:
                return find_format("q8")
        other = format and format.instead(path, inputs)
        return find_format(other) if other else format

    def _encode(self, format: Format, m: Matrix, path: str) -> Matrix:
        if isinstance(format, Floats):
            m = _with_scales(m, format.dtype)
        weight = m.dense()
        if not (format.mode or format.calibrated):  # MLX's own
            return format.encode(weight, self._threads)
        importance = self._importance.get(path, np.ones(m.inputs)) if format.calibrated else None
        encode = functools.partial(self._encode_in_parts, format, weight, importance, path)
        if format.slow:
            return cached(contents_key(format.name, weight), encode, self._caches)
        if format.calibrated and self._source:  # by name, so that the weights are not even read
            return cached(short_hash([self._source, self.name, path]), encode, self._caches)
        return encode()

    def _encode_in_parts(
        self, format: Format, weight: mx.array, importance: Importance, path: str
    ) -> Matrix:
        parts = []
        if weight.ndim > 2:
            for i, expert in enumerate(weight):
                inputs = importance if importance is None or importance.ndim == 1 else importance[i]
                parts.append(self._encode_in_parts(format, expert, inputs, path))
            return _join(parts, mx.stack)
        for rows in row_slices(len(weight), weight.shape[1], format.channels):
            if not mx.isfinite(weight[rows]).all():
                raise SpecdecError(f"{path} holds values that are not numbers. Check the weights.")
            parts.append(format.encode(weight[rows], self._threads, importance))
            mx.eval(parts[-1].arrays)
        return _join(parts, mx.concatenate)


def _matches(path: str, part: str) -> bool:
    """Matches whole dotted names, so layers.1 is not layers.10. `part` may hold a *."""
    return fnmatchcase(f".{path}.", f"*.{part}.*")


def _with_scales(m: Matrix, dtype: mx.Dtype) -> Matrix:
    """Casts float scales and biases to `dtype`, so that `dense` computes in that type."""
    if m.scales is None or not mx.issubdtype(m.scales.dtype, mx.floating):
        return m
    biases = None if m.biases is None else m.biases.astype(dtype)
    return replace(m, scales=m.scales.astype(dtype), biases=biases)


def _join(matrices: list[Matrix], join: Callable[[list[mx.array]], mx.array]) -> Matrix:
    parts = [part for part in PARTS if getattr(matrices[0], part) is not None]
    joined: dict[str, Any] = {p: join([getattr(m, p) for m in matrices]) for p in parts}
    return replace(matrices[0], **joined)


def read_matrix(leaf: nn.Module) -> Matrix:
    if (coded := getattr(leaf, "coded", None)) is not None:  # in a format that mlx-lm lacks
        return replace(coded, bias=leaf.get("bias"))
    if "scales" not in leaf:
        return Matrix(leaf.weight, bias=leaf.get("bias"))
    return Matrix(
        leaf.weight,
        leaf.scales,
        leaf.get("biases"),
        leaf.bits,
        leaf.group_size,
        leaf.mode,
        leaf.get("bias"),
        global_scale=leaf.get("global_scale"),
    )
