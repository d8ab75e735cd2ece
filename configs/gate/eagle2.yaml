_target_: specdec.Eagle2Gate
width: 6
nodes: 60
top_k: 10
