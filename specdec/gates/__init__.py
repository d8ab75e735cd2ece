"""Gates choose each round's draft width."""

from specdec.gates.cost import CostGate
from specdec.gates.fixed import FixedGate

__all__ = ["CostGate", "FixedGate"]
