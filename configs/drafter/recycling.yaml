_target_: drafters.RecyclingDrafter
top_k: 8
nodes: 32
