_target_: specdec.ReferenceGate
width: 7
decay: 0.95
idle_decay: 0.93
probe_depth: 1
caps:
  mtp: 4
  dflash2: 7
