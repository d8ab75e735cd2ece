_target_: drafters.NgramDrafter
min_n: 2
max_n: 4
