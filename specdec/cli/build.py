"""Makes the library's objects from a config."""

import functools
import os
import sys
from dataclasses import asdict
from typing import Any, TypeVar

import hydra
from hydra.errors import HydraException

from specdec.cli.config import Config
from specdec.costs import CostTable, cost_key, find_costs
from specdec.engine import Drafter, Gate, Request
from specdec.errors import SpecdecError, first_line
from specdec.sampling import Sampling, find_rule
from specdec.target import Target, load_target

T = TypeVar("T")


def build_target(config: Config) -> Target:
    t = config.target
    return _load(t.path, weights=t.weights, kernels=t.kernels, threads=t.threads, adapter=t.adapter)


_load = functools.lru_cache(maxsize=1)(load_target)  # a sweep's jobs share their target


def build_drafter(node: dict[str, Any]) -> Drafter | None:
    return _instantiate(node, Drafter) if node.get("_target_") else None  # type: ignore[type-abstract]


def build_gate(config: Config) -> Gate:
    return _instantiate(config.gate, Gate)  # type: ignore[type-abstract]


def build_request(config: Config) -> Request:
    """Everything but the prompt."""
    find_rule(config.accept.rule)
    sampling = Sampling(**asdict(config.sampling))
    return Request([], config.max_tokens, sampling, config.seed, stop=config.stop)


def given_costs(config: Config) -> CostTable | None:
    table = None if config.costs is None else CostTable.load(config.costs)
    return table.as_foreign() if table and config.foreign_costs else table


def fitting_costs(given: CostTable | None, target: Target, drafters: list[Drafter]) -> CostTable:
    if given is None:
        return find_costs(target, *drafters)
    given.check_fits(cost_key(target))
    for drafter in drafters:
        drafter.attach(target)
        given = given.with_drafter(drafter.cost_key, functools.partial(find_costs, target, drafter))
    return given


def _instantiate(node: dict[str, Any], kind: type[T]) -> T:
    name = node.get("_target_")
    if os.getcwd() not in sys.path:  # as `python -m` would, but behind the installed packages
        sys.path.append(os.getcwd())
    try:
        made = hydra.utils.instantiate(node, _convert_="all")
    except HydraException as error:
        cause = error.__cause__ or error
        if isinstance(cause, SpecdecError):
            raise cause from None
        raise SpecdecError(
            f"Cannot make {name}: {first_line(cause)}. Check its options."
        ) from error
    if not isinstance(made, kind):
        raise SpecdecError(f"{name} is no {kind.__name__}. Derive it from specdec.{kind.__name__}.")
    return made
