"""Gates choose each round's draft width."""

from specdec.gates.bandit import BanditGate
from specdec.gates.cost import CostGate
from specdec.gates.fixed import FixedGate
from specdec.gates.heuristic import HeuristicGate
from specdec.gates.likeliest import DDTreeGate, Eagle2Gate
from specdec.gates.reference import ReferenceGate
from specdec.gates.threshold import ThresholdGate
