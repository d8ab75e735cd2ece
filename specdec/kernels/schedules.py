"""Picks the kernel, the tile and the prefetching for each shape of projection and band of rows.

No choice changes a result, so it goes by the clock alone. The choices are cached for the machine.
"""

import hashlib
import json
import logging
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from math import ceil
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

from specdec.kernels.interface import Kernels
from specdec.kernels.native import KERNEL_VERSION, NativeKernels
from specdec.kernels.streams import claim_stream
from specdec.store.files import cache_folder, write_json
from specdec.system.machine import describe_hardware
from specdec.system.progress import progress_bar

log = logging.getLogger(__name__)

BANDS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 40)  # the row count at which each band is timed
HEATS, FINALS, FINALISTS = 3, 8, 2  # sweeps of all schedules, then of the best and the default
MIN_GAIN = 0.03  # a schedule's median must beat the default's by this; less may be noise
MIN_SECONDS = 2e-4  # a shape whose projections take less in all, at one row, is not tuned


class Schedule(NamedTuple):
    """Mirrors csrc/schedule.h."""

    staged: bool
    tile_rows: int
    streams: int
    lookahead: int


def tune_schedules(kernels: Kernels, afresh: bool) -> None:
    """Tunes the loaded shapes that have no cached schedule, or all of them if `afresh`."""
    claim_stream()
    if not isinstance(kernels, NativeKernels):
        return
    module, backend = kernels.module, kernels.backend
    chosen = apply_cached(kernels)
    shapes = [
        shape
        for shape in module.loaded_shapes(backend)
        if (afresh or shape not in chosen)
        and module.time_shape(backend, shape, 1, 1 << 30) > MIN_SECONDS
    ]
    if not shapes:
        return
    with progress_bar("Choosing kernels", "row counts") as progress:
        for done, rows in enumerate(BANDS, start=1):
            for shape, best in _choose(kernels, shapes, rows).items():
                module.set_schedule(backend, shape, rows, *best)
                chosen.setdefault(shape, {})[str(rows)] = best
            progress(done, len(BANDS))
    with suppress(OSError):  # saving the cost table warns of a cache that cannot be written
        write_json(_path(kernels), chosen)


def apply_cached(kernels: NativeKernels) -> dict[str, dict[str, Schedule]]:
    """Sets the cached schedules, and returns them by shape and rows. Others keep the default."""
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


def candidates(default: Schedule, shape: str, rows: int, max_tile_rows: int) -> list[Schedule]:
    has_both = shape.endswith(("affine4", "affine8"))  # a fused kernel and a staged one
    found = [default]
    if rows <= 8 and (has_both or "float" in shape):
        found += [default._replace(streams=streams) for streams in (1, 2, 4)]
    if rows <= 8:
        found += [default._replace(lookahead=size) for size in (1536, 4096, 8192)]
    if rows >= 3:
        tiles = ceil(rows / max_tile_rows)  # the fewest; one more leaves registers to spare
        kernels = (False, True) if has_both else (default.staged,)
        sizes = default.tile_rows, min(ceil(rows / (tiles + 1)), max_tile_rows - 1)
        found += [default._replace(staged=s, tile_rows=n) for s in kernels for n in sizes]
    return list(dict.fromkeys(found))


def _choose(kernels: NativeKernels, shapes: list[str], rows: int) -> dict[str, Schedule]:
    module, backend = kernels.module, kernels.backend
    default = Schedule(*module.default_schedule(rows))
    max_bytes = (24 << 20) // ceil(rows / 8)

    def race(entries: dict[str, list[Schedule]], sweeps: int) -> dict[str, list[Schedule]]:
        """Sorts each shape's schedules, fastest first. The shapes are timed in alternation, so
        that each evicts the others' weights from the CPU's caches."""
        times = defaultdict[tuple[str, Schedule], list[float]](list)
        for turn in list(zip_longest(*entries.values())) * sweeps:
            for shape, schedule in zip(entries, turn, strict=True):
                if schedule:
                    module.set_schedule(backend, shape, rows, *schedule)
                    seconds = module.time_shape(backend, shape, rows, max_bytes)
                    times[shape, schedule].append(seconds)

        def ratio(shape: str, schedule: Schedule) -> float:
            found = median(map(truediv, times[shape, schedule], times[shape, default]))
            return found - MIN_GAIN if schedule == default else found

        return {shape: sorted(tried, key=partial(ratio, shape)) for shape, tried in entries.items()}

    heats = race({s: candidates(default, s, rows, backend.tile_rows) for s in shapes}, HEATS)
    finalists = {s: list(dict.fromkeys([default, *best[:FINALISTS]])) for s, best in heats.items()}
    return {shape: best[0] for shape, best in race(finalists, FINALS).items()}


def _path(kernels: NativeKernels) -> Path:
    key = f"{describe_hardware()} {kernels.name} {kernels.threads} {KERNEL_VERSION}"
    return cache_folder("schedules") / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"
