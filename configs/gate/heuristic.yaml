_target_: specdec.HeuristicGate
width: 8
first: 5
