_target_: specdec.FixedGate
width: 3
nodes: 0 # a chain
beam: 4
