_target_: specdec.ThresholdGate
width: 8
threshold: 0.4
