"""What verifying and drafting cost on this machine."""

from specdec.costs.store import cost_key, find_costs, tune
from specdec.costs.table import CostTable

__all__ = ["CostTable", "cost_key", "find_costs", "tune"]
