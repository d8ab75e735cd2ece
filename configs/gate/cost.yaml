_target_: specdec.CostGate
width: 8
