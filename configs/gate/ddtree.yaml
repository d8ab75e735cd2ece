_target_: specdec.DDTreeGate
width: 15
nodes: 64
