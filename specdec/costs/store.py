"""Finds the table that fits a target, measuring and caching what is missing."""

import hashlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from specdec.costs.measure import measure_batching, measure_draft, measure_verify
from specdec.costs.table import CostTable
from specdec.errors import SpecdecError, first_line
from specdec.files import cache_folder
from specdec.kernels import KERNEL_VERSION, MLX_VERSION
from specdec.kernels.schedules import tune_schedules
from specdec.machine import describe_hardware
from specdec.speculation import Drafter
from specdec.target import Target

log = logging.getLogger(__name__)


def cost_key(target: Target) -> dict[str, Any]:
    """All that a table must share with a run. The revision stands for the model, wherever it is."""
    on_gpu = mx.default_device() == mx.gpu
    return {
        "hardware": describe_hardware(),
        "device": mx.device_info().get("device_name", "gpu") if on_gpu else "cpu",
        "mlx": MLX_VERSION,
        "kernels": target.kernels.name,
        "kernel_version": KERNEL_VERSION,
        "threads": target.kernels.threads,
        "model_revision": target.revision,
        "weights": target.weights,
        "kv_bits": target.kv_bits,
    }


def find_costs(target: Target, *drafters: Drafter) -> CostTable:
    """The cached table, after measuring whatever it lacks."""
    for drafter in drafters:
        drafter.attach(target)
    table = _read_cached(cost_key(target))
    if table is None:
        return tune(target, *drafters)
    return _add_drafters(table, target, [d for d in drafters if d.cost_key not in table.draft_ms])


def tune(target: Target, *drafters: Drafter) -> CostTable:
    """Measures afresh, and caches the table for later runs."""
    for drafter in drafters:
        drafter.attach(target)  # refuse a misfit before the long part
    log.info("Measuring this machine's costs for %s. They are cached for later.", target.name)
    tune_schedules(target.kernels, afresh=True)
    table = CostTable(cost_key(target), measure_verify(target))
    _write_cached(table)
    return _add_drafters(table, target, list(drafters))


def _add_drafters(table: CostTable, target: Target, drafters: list[Drafter]) -> CostTable:
    for drafter in drafters:
        tune_schedules(target.kernels, afresh=False)
        curves = {drafter.cost_key: measure_draft(target, drafter, table.verify_ms)}
        factors = {drafter.cost_key: measure_batching(target, drafter)}
        table = replace(
            table,
            draft_ms=table.draft_ms | curves,
            draft_batch_factor=table.draft_batch_factor | factors,
        )
        _write_cached(table)
    return table


def _cache_path(key: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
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


def _write_cached(table: CostTable) -> None:
    try:
        table.save(_cache_path(table.key))
    except OSError as error:
        log.warning("Cannot cache the cost table (%s). Set XDG_CACHE_HOME.", first_line(error))
