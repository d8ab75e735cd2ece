_target_: specdec.FixedGate
width: 3
