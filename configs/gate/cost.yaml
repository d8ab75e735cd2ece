_target_: specdec.CostGate
width: 8
nodes: 31 # 0 allows only chains
beam: 1
memory: 64 # answers to learn from; 0 starts each afresh
