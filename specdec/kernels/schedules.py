"""Picks the kernel, the tile and the prefetching for each shape of projection and band of rows.

No choice changes a result, so it goes by the clock alone. The choices are cached for the machine.
"""

import hashlib
import json
import logging
from contextlib import suppress
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

from specdec.files import cache_folder, write_json
from specdec.kernels.interface import Kernels
from specdec.kernels.native import KERNEL_VERSION, NativeKernels
from specdec.kernels.streams import claim_stream
from specdec.machine import describe_hardware
from specdec.progress import progress_bar

log = logging.getLogger(__name__)

# Rows that stand for each band, and the weights to time them on. Few rows are bound by memory, so
# they must read more than any cache holds.
BANDS = {1: 128 << 20, 3: 128 << 20, 8: 48 << 20, 16: 16 << 20, 40: 8 << 20}
SWEEPS = 9
LEAST_GAIN = 0.03  # over the default in the same sweep, as a median; less may be noise
LEAST_SECONDS = 2e-4  # for one row through all of a shape; less is not worth tuning


class Schedule(NamedTuple):
    """As in csrc/schedule.h."""

    staged: bool
    tile_rows: int
    streams: int
    lookahead: int


def tune_schedules(kernels: Kernels, afresh: bool) -> None:
    """For the shapes that are loaded: all of them, or only those that were never tuned."""
    claim_stream()
    if not isinstance(kernels, NativeKernels):
        return
    module, backend, chosen = kernels.module, kernels.backend, apply_cached(kernels)
    shapes = [
        shape
        for shape in module.loaded_shapes(backend)
        if (afresh or shape not in chosen)
        and module.time_shape(backend, shape, 1, BANDS[1]) > LEAST_SECONDS
    ]
    with progress_bar("Choosing kernels", "shapes") as progress:
        for done, shape in enumerate(shapes, start=1):
            chosen[shape] = {str(rows): _choose(kernels, shape, rows) for rows in BANDS}
            progress(done, len(shapes))
    if shapes:
        with suppress(OSError):  # the cost table's cache gives the warning
            write_json(_path(kernels), chosen)


def apply_cached(kernels: NativeKernels) -> dict[str, dict[str, Schedule]]:
    """Returns the choices that it found and could use. The defaults serve for the rest."""
    applied, path = {}, _path(kernels)
    try:
        for shape, bands in json.loads(path.read_bytes()).items():
            for rows, schedule in bands.items():
                kernels.module.set_schedule(kernels.backend, shape, int(rows), *schedule)
            applied[shape] = bands
    except OSError:
        pass
    except (ValueError, TypeError, AttributeError):
        log.warning("%s is damaged. Run `specdec tune` to replace it.", path)
    return applied


def candidates(default: Schedule, shape: str, rows: int) -> list[Schedule]:
    has_both = shape.endswith(("affine4", "affine8"))  # a fused kernel and a staged one
    found = [default]
    if rows <= 8 and (has_both or "float" in shape):
        found += [default._replace(streams=streams) for streams in (1, 2, 4)]
    if rows <= 3:
        found += [default._replace(lookahead=size) for size in (1536, 8192)]
    else:
        kernels = (False, True) if has_both else (default.staged,)
        found += [default._replace(staged=s, tile_rows=n) for s in kernels for n in (4, 8)]
    return list(dict.fromkeys(found))


def _choose(kernels: NativeKernels, shape: str, rows: int) -> Schedule:
    module, backend = kernels.module, kernels.backend
    default = Schedule(*module.default_schedule(rows))
    times: dict[Schedule, list[float]] = {s: [] for s in candidates(default, shape, rows)}
    for _ in range(SWEEPS):
        for schedule, samples in times.items():
            module.set_schedule(backend, shape, rows, *schedule)
            samples.append(module.time_shape(backend, shape, rows, BANDS[rows]))
    ratios = {s: median(map(truediv, samples, times[default])) for s, samples in times.items()}
    ratios[default] -= LEAST_GAIN
    best = min(ratios, key=ratios.__getitem__)
    module.set_schedule(backend, shape, rows, *best)
    return best


def _path(kernels: NativeKernels) -> Path:
    key = f"{describe_hardware()} {kernels.name} {kernels.threads} {KERNEL_VERSION}"
    return cache_folder("schedules") / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
