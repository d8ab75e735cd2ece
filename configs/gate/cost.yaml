# Also takes gate.nodes (31) and gate.beam (1).
_target_: specdec.CostGate
width: 8
