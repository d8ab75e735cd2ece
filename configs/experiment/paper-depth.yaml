# @package _global_
# A sweep of depth by acceptance, with the synthetic drafter. Run it with -m.
defaults:
  - override /target: smollm2-360m
  - override /drafter: synthetic
  - override /gate: fixed

data:
  limit: 24
max_tokens: 96
explain: 0
hydra:
  sweeper:
    params:
      drafter.acceptance: 0.3,0.5,0.7,0.9
      gate.width: 1,2,3,5,8
