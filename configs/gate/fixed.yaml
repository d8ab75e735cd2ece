# Also takes gate.nodes (0) and gate.beam (4).
_target_: specdec.FixedGate
width: 3
