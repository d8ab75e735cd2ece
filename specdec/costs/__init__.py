"""What verifying and drafting cost. Reading a table needs no MLX; measuring one does."""

import importlib
from typing import TYPE_CHECKING, Any

from specdec.costs.table import CostTable

if TYPE_CHECKING:
    from specdec.costs.store import cost_key, find_costs, tune

__all__ = ["CostTable", "cost_key", "find_costs", "tune"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("specdec.costs.store"), name)
    raise AttributeError(f"module 'specdec.costs' has no attribute {name!r}")
