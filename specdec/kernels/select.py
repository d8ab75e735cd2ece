"""Chooses the kernels for this machine."""

import functools
import logging
from weakref import WeakValueDictionary

import mlx.core as mx

from specdec.errors import SpecdecError, check_integer, first_line
from specdec.kernels.interface import Kernels
from specdec.kernels.metal import ExactMetalKernels, MetalKernels
from specdec.kernels.metal.trial import metal_fault
from specdec.kernels.native import NativeKernels, load_extension
from specdec.kernels.schedules import apply_cached
from specdec.kernels.stock import StockKernels
from specdec.kernels.stock.exact import ExactKernels
from specdec.kernels.streams import claim_stream
from specdec.system.cores import usable_cpus

log = logging.getLogger(__name__)

ON_MLX: dict[str, type[StockKernels]] = {
    kind.name: kind for kind in (StockKernels, ExactKernels, MetalKernels, ExactMetalKernels)
}
# A pool's threads end with the last model that runs on it.
_in_use: WeakValueDictionary[tuple[str, int], Kernels] = WeakValueDictionary()


def available_kernels() -> list[str]:
    """The names that this machine can run, the fastest CPU path first."""
    metal = ["metal"] if mx.metal.is_available() and mx.default_device() == mx.gpu else []
    try:
        return [*load_extension().supported_isas(), "stock", *metal]
    except ImportError:
        return ["stock", *metal]


def select_kernels(name: str = "auto", threads: int | None = None, exact: bool = False) -> Kernels:
    """Equal arguments give the same object, so a target and its drafter share one thread pool.

    `exact` makes MLX's own kernels row-invariant, as the native ones always are.
    """
    claim_stream()
    if threads is not None:
        check_integer("threads", threads, 1, 1024)
    available = available_kernels()
    if name == "auto":
        name = "stock" if mx.default_device() == mx.gpu else available[0]
        if name == "stock":
            _announce_stock()
    if name not in available:
        choices = ", ".join(["auto", *available])
        raise SpecdecError(f"This machine has no {name!r} kernels. Choose one of: {choices}.")
    if name == "metal" and (fault := metal_fault()):
        _announce_fallback(fault)
        name = "stock"
    if name in ON_MLX:
        return _build(f"{name}+exact" if exact else name, 1)
    return _build(name, threads or usable_cpus())


def native_encoder(threads: int) -> NativeKernels | None:
    """The kernels that encode weights, whichever will run them. None if they are not built."""
    kernels = select_kernels(available_kernels()[0], threads)
    return kernels if isinstance(kernels, NativeKernels) else None


@functools.lru_cache(maxsize=1)  # an encoder asks again for each matrix
def _build(name: str, threads: int) -> Kernels:
    if (kernels := _in_use.get((name, threads))) is not None:
        return kernels
    if name in ON_MLX:
        kernels = ON_MLX[name]()
    else:
        kernels = NativeKernels(name, threads)
        apply_cached(kernels)
    return _in_use.setdefault((name, threads), kernels)


@functools.cache
def _announce_fallback(fault: str) -> None:
    log.warning("Running on stock MLX in place of our Metal kernels, since %s.", fault)


@functools.cache
def _announce_stock() -> None:
    if mx.default_device() == mx.gpu:
        log.warning("Running on stock MLX's GPU kernels.")
        return
    try:
        load_extension()
    except ImportError as error:
        log.warning(
            "Running on stock MLX, which is slow on a CPU. specdec's kernels did not load: %s.",
            first_line(error),
        )
