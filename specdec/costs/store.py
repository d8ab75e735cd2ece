"""Finds the table that fits a target, measuring and caching what is missing.

One moment never decides a table. A later process checks each of its parts quickly, and marks it as
confirmed or measures again. Rounds that contradict the table take that mark away.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.costs.audit import draft_holds, rounds_agree, verify_holds
from specdec.costs.curves import ANY_DRAFTER
from specdec.costs.disturbance import LoadMonitor, is_calm
from specdec.costs.measure import measure_batching, measure_draft, measure_verify
from specdec.costs.table import CostTable
from specdec.errors import SpecdecError, first_line
from specdec.kernels import KERNEL_VERSION, MLX_VERSION, Kernels
from specdec.kernels.schedules import tune_schedules
from specdec.speculation import Drafter
from specdec.speculation.digests import code_of
from specdec.store.files import cache_folder, write_text
from specdec.store.sources import short_hash
from specdec.store.turns import taking_turn
from specdec.system.cores import cores_for
from specdec.system.machine import describe_hardware
from specdec.target import Target

log = logging.getLogger(__name__)

BUSY = "Measured while other programs were using the cores."
CHECKS = 3  # a check can have a bad moment too, so one that agrees is enough
CACHE_VERSION = 2  # a table of version 1 may be from a busy or a cramped machine
# For a target that has no timings: every pass costs the same, and a drafted token a twentieth.
FLAT = CostTable(
    {}, {0: {1: 1, 64: 1}}, {ANY_DRAFTER: {0: {1: 0.05}}}, kind="written", relative=True
)
# Tables that this process will not check again, even if BUSY, so that a sweep's jobs share one.
_accepted: set[Path] = set()
_contradicted: set[Path] = set()  # rounds reopen a table only once in a process


def cost_key(target: Target) -> dict[str, Any]:
    """All that a table must share with a run. The revision stands for the model, wherever it is."""
    on_gpu = mx.default_device() == mx.gpu
    cores = cores_for(target.kernels.cpu_threads)
    short = f", of which {cores} usable" if cores < target.kernels.threads else ""
    return {
        "hardware": describe_hardware() + short,
        "device": mx.device_info().get("device_name", "gpu") if on_gpu else "cpu",
        "mlx": MLX_VERSION,
        "kernels": target.kernels.name,
        "kernel_version": KERNEL_VERSION,
        "threads": target.kernels.threads,
        "model_revision": target.revision,
        "weights": target.weights,
        "kv_bits": target.kv_bits,
        **({"rows": list(target.rows)} if target.rows else {}),
    }


def find_costs(target: Target, *drafters: Drafter) -> CostTable:
    """The cached table, after measuring whatever it lacks or has from other code."""
    for drafter in drafters:
        drafter.attach(target)
    key = cost_key(target)
    if not target.is_timed:
        return replace(FLAT, key=key)
    table = _read_cached(key)
    if table and not _is_in_doubt(table, drafters) and not _unpriced(table, drafters):
        return table
    with taking_turn(target.kernels.cpu_threads):
        table = _read_cached(key)  # the job that this one waited for may have measured it
        if table is None or (_is_in_doubt(table, drafters) and _is_wrong(table, target, drafters)):
            return tune(target, *drafters)
        _accepted.add(_cache_path(key))
        return _add_drafters(table, target, _unpriced(table, drafters))


def tune(target: Target, *drafters: Drafter) -> CostTable:
    """Measures afresh, and caches the table for later runs."""
    target.check_timed()
    for drafter in drafters:
        drafter.attach(target)  # refuse a misfit before the long part
    with taking_turn(target.kernels.cpu_threads):
        log.info("Measuring this machine's costs for %s. They are cached for later.", target.name)
        _choose_schedules(target.kernels, afresh=True)
        monitor = LoadMonitor(target.kernels)
        table = _kept(CostTable(cost_key(target), measure_verify(target, monitor)), monitor)
        return _add_drafters(table, target, list(drafters))


def review_costs(table: CostTable, rounds: Iterable[tuple[int, int, float]]) -> None:
    """Has a cached table checked before its next use, unless these `rounds_agree` with it."""
    if table.kind != "measured" or (path := _cache_path(table.key)) in _contradicted:
        return
    if not rounds_agree(table, rounds):
        _contradicted.add(path)
        _accepted.discard(path)
        with suppress(OSError):
            _confirmation(table, None)[0].unlink()


def _add_drafters(table: CostTable, target: Target, drafters: list[Drafter]) -> CostTable:
    for drafter in drafters:
        _choose_schedules(target.kernels, afresh=False)
        monitor = LoadMonitor(target.kernels)
        curves, catch_up = measure_draft(target, drafter, table.verify_ms, monitor)
        factors = measure_batching(target, drafter, monitor)
        table = table.with_prices(drafter.cost_key, curves, factors, catch_up)
        table = _kept(table, monitor, drafter)
    return table


def _choose_schedules(kernels: Kernels, afresh: bool) -> None:
    # Schedules are cached by the thread count alone, so too few cores must not decide them.
    if cores_for(kernels.cpu_threads) == kernels.threads:
        tune_schedules(kernels, afresh)


def _is_in_doubt(table: CostTable, drafters: Sequence[Drafter]) -> bool:
    if _cache_path(table.key) in _accepted:
        return False
    return table.note == BUSY or bool(_unconfirmed(table, drafters))


def _is_wrong(table: CostTable, target: Target, drafters: Sequence[Drafter]) -> bool:
    """Checks the parts that are in doubt, and confirms those that hold. It needs a calm machine."""
    if not is_calm(target.kernels):
        return False
    if table.note == BUSY:
        return True
    for part in _unconfirmed(table, drafters):
        if not any(_holds(table, target, part) for _ in range(CHECKS)):
            log.info("The cached costs differ from what this machine gives now.")
            return True
        with suppress(OSError):
            write_text(*_confirmation(table, part))
    return False


def _holds(table: CostTable, target: Target, part: Drafter | None) -> bool:
    return verify_holds(table, target) if part is None else draft_holds(table, target, part)


def _unconfirmed(table: CostTable, drafters: Sequence[Drafter]) -> list[Drafter | None]:
    """The priced drafters that no later moment has checked. None stands for the target."""
    unpriced = _unpriced(table, drafters)
    parts = [None, *(drafter for drafter in drafters if drafter not in unpriced)]
    return [part for part in parts if not _file_holds(*_confirmation(table, part))]


def _confirmation(table: CostTable, part: Drafter | None) -> tuple[Path, str]:
    """The file that marks a part as confirmed, and the digest of its curves that it must hold."""
    name = "" if part is None else part.cost_key
    curves = [table.verify_ms, table.draft_ms.get(name), table.catch_up_ms.get(name)]
    return _cache_path(table.key).with_suffix(f".{short_hash(name)}.confirmed"), short_hash(curves)


def _file_holds(path: Path, text: str) -> bool:
    with suppress(OSError, ValueError):
        return path.read_text() == text
    return False


def _unpriced(table: CostTable, drafters: Sequence[Drafter]) -> list[Drafter]:
    def is_priced(drafter: Drafter) -> bool:
        is_same_code = _file_holds(_code_path(table.key, drafter), code_of(drafter))
        return is_same_code and drafter.cost_key in table.catch_up_ms

    return [drafter for drafter in drafters if not is_priced(drafter)]


def _code_path(key: dict[str, Any], drafter: Drafter) -> Path:
    """The file with the digest of the drafter's code as it was when its curves were measured."""
    return _cache_path(key).with_suffix(f".{short_hash(drafter.cost_key)}.code")


def _cache_path(key: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps([CACHE_VERSION, key], sort_keys=True).encode()).hexdigest()
    return cache_folder("costs") / f"{digest[:20]}.json"


def _read_cached(key: dict[str, Any]) -> CostTable | None:
    path = _cache_path(key)
    if not os.path.exists(path):
        return None
    try:
        table = CostTable.load(path)
        table.check_fits(key)
    except SpecdecError:
        log.warning("The cached cost table %s is damaged, so it is measured again.", path)
        return None
    return table


def _kept(table: CostTable, monitor: LoadMonitor, drafter: Drafter | None = None) -> CostTable:
    """Caches the table that was just measured, or that has just gained this drafter."""
    if monitor.was_disturbed and table.note != BUSY:
        log.info("The machine is busy, so its costs will be measured again when it is calm.")
        table = replace(table, note=BUSY)
    path = _cache_path(table.key)
    _accepted.add(path)
    try:
        table.save(path)
        if drafter is not None:
            write_text(_code_path(table.key, drafter), code_of(drafter))
    except OSError as error:
        log.warning("Cannot cache the cost table (%s). Set XDG_CACHE_HOME.", first_line(error))
    return table
