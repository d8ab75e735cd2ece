_target_: drafters.SuffixDrafter
max_tokens: 200000 # of earlier outputs
