_target_: drafters.SparseDrafter
budget: 512 # tokens that each head sees
