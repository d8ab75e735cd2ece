"""Finds the row counts at which a stock product gives a row the same bits.

MLX picks a kernel by the count, and each adds in its own order. Its thresholds move with the chip
and the release, so they are measured.
"""

import functools
import json
import math
import os
import platform
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from specdec.kernels.interface import Matrix
from specdec.kernels.native import MLX_VERSION
from specdec.kernels.stock.linear import StockLinear
from specdec.store.files import cache_folder, write_json
from specdec.store.sources import short_hash
from specdec.system.machine import describe_hardware

MAX_ROWS = 32
WIDEST_VERIFY = 9  # rows in the longest chain that the default gate verifies
UNIT = 32  # inputs that are shuffled together; their codes fill whole words at any bit width
VERSION = 1  # raise it when the cached files change

_known: dict[Path, list[int]] = {}


def alike_counts(matrix: Matrix, dtype: mx.Dtype) -> list[int]:
    """The row counts that a product may be padded to, rising. [1] if none are known to agree."""
    shape = len(matrix.weight), matrix.inputs, matrix.format, dtype
    file = cache_folder("row_counts") / f"{short_hash([VERSION, _machine(), shape])}.json"
    if file not in _known:
        try:
            _known[file] = sorted(map(int, json.loads(file.read_bytes())["counts"]))
        except (OSError, ValueError, LookupError, TypeError):
            _known[file] = _choose(find_classes(matrix, dtype))
            with suppress(OSError):
                write_json(file, {"format_version": VERSION, "counts": _known[file]})
    return _known[file]


def find_classes(matrix: Matrix, dtype: mx.Dtype) -> list[list[int]]:
    """Groups the row counts by the bits that they give one test row. A count is left out if that
    row's result depends on its place in the pass, or on the other rows."""
    if matrix.inputs % UNIT or matrix.inputs < 2 * UNIT:
        return []
    random, classes = np.random.default_rng(0), defaultdict(list)
    cancelling, row = _cancelling(matrix, random)
    product = StockLinear(cancelling).product
    for count in range(1, MAX_ROWS + 1):
        among = random.normal(size=(count, len(row)))
        among[[0, -1]] = row
        ends, copies = (product(mx.array(x, dtype)) for x in (among, np.tile(row, (count, 1))))
        found = np.asarray(mx.concatenate([ends[:1], ends[-1:], copies]).astype(mx.float32))
        if found.any() and (found == found[0]).all():  # with no rounding error, nothing shows
            classes[found[0].tobytes()].append(count)
    return list(classes.values())


def _choose(classes: list[list[int]]) -> list[int]:
    """Of the classes that reach WIDEST_VERIFY rows, the one that starts lowest, and so pads least.
    Failing that, the class that includes the count 1."""
    wide = [counts for counts in classes if counts[-1] >= WIDEST_VERIFY]
    return min(wide, default=next((counts for counts in classes if counts[0] == 1), [1]))


def _cancelling(matrix: Matrix, random: np.random.Generator) -> tuple[Matrix, np.ndarray]:
    """A matrix of that shape and a row whose true product is 0, so that it is rounding error alone.

    On other inputs, the result's own rounding to 16 bits hides nearly every change of order. Half
    of the columns are a shuffled copy of the others, and meet the same inputs negated.
    """
    outputs, units = len(matrix.weight), matrix.inputs // UNIT
    half = units // 2
    order = np.concatenate([np.arange(half), random.permutation(half), [0] * (units % 2)])
    order = order.astype(np.int32)
    weight = matrix.weight.reshape(outputs, units, -1)[:, mx.array(order)].reshape(outputs, -1)
    sizes = np.exp(random.normal(size=(half, UNIT))) / math.e
    signs = np.repeat([1, -1, 0], [half, half, units % 2])[:, None]
    row = (random.normal(size=(half, UNIT)) * sizes)[order] * signs

    def level(x: mx.array | None) -> mx.array | None:  # so that a unit may move between groups
        return x if x is None else mx.contiguous(mx.broadcast_to(x[:, :1], x.shape))

    parts = {"weight": weight, "scales": level(matrix.scales), "biases": level(matrix.biases)}
    return replace(matrix, bias=None, **parts), row.ravel()  # type: ignore[arg-type]


@functools.cache
def _machine() -> list[object]:
    settings = {name: value for name, value in os.environ.items() if name.startswith("MLX_")}
    device = mx.default_device(), mx.device_info().get("architecture")
    return [describe_hardware(), platform.platform(), MLX_VERSION, device, sorted(settings.items())]
