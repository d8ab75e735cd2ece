_target_: specdec.BanditGate
width: 8
exploration: 0.1
decay: 0.998
